"""Two large models are held at the same time, so each process gives back what it no longer needs."""

import ctypes
import gc
import platform

from dropbench.porting.portable import Portable

LARGE = 10_000_000  # weights, and values for one row


def release_after(network: Portable) -> None:
    if network.model.parameters + sum(network.model.widths) > LARGE:
        gc.collect()  # frameworks leave a call's arrays in cycles
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
