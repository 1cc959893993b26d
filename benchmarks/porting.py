"""The time and memory that `dropbench port` takes, as a whole command with its proof and report.

    python benchmarks/porting.py            # a LeNet and ResNet-50, from PyTorch to Keras
    python benchmarks/porting.py small --to mxnet

ResNet-50 is microsoft/resnet-50, which needs the library transformers and is downloaded once. Memory is the peak of
all the command's processes together. It exits 1 if a port is not proven, or misses its target.
"""

import argparse
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import NamedTuple

import psutil

SMALL = """
import torch
from torch import nn

def load():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(inputs, filters, 5), nn.ReLU(), nn.MaxPool2d(2)) for inputs, filters in ((1, 6), (6, 16))]
    head = [nn.Flatten(), nn.Linear(256, 84), nn.ReLU(), nn.Dropout(), nn.Linear(84, 10)]
    return nn.Sequential(*blocks[0], *blocks[1], *head)
"""
RESNET = """
from transformers import ResNetForImageClassification

def load():
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
"""


class Case(NamedTuple):
    code: str
    shape: str
    seconds: float
    gigabytes: float = 4.0


CASES = {"small": Case(SMALL, "1,28,28", 10), "resnet-50": Case(RESNET, "3,224,224", 60)}


def measure(case: Case, to: str) -> tuple[int, float, float, float]:
    """The exit status, seconds, CPU seconds and gigabytes."""
    with TemporaryDirectory() as folder:
        Path(folder, "net.py").write_text(case.code)
        subprocess.run([sys.executable, "-c", "import net; net.load()"], cwd=folder, check=True, capture_output=True)
        command = [sys.executable, "-m", "dropbench", "port", "net.py", "--to", to, "--input-shape", case.shape]
        used, started, peak = cpu_seconds(), perf_counter(), 0
        process = psutil.Popen([*command, "--out", "out"], cwd=folder, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            sleep(0.05)
        return process.returncode, perf_counter() - started, cpu_seconds() - used, peak / 1e9


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=CASES)
    parser.add_argument("--to", default="keras", choices=("torch", "keras", "mxnet"))
    options, missed = parser.parse_args(), False
    for name in [options.case] if options.case else CASES:
        case = CASES[name]
        status, seconds, cpu, gigabytes = measure(case, options.to)
        print(
            f"{name} to {options.to}: {'NOT proven' if status else 'proven'} in {seconds:.1f} s "
            f"(target {case.seconds}), {cpu:.1f} CPU seconds and {gigabytes:.2f} GB (target {case.gigabytes:g})"
        )
        missed |= status != 0 or seconds > case.seconds or gigabytes > case.gigabytes
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
