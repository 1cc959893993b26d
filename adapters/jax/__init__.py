"""JAX, with Equinox and optax. Jobs reach these modules as attributes of `host.framework`."""

from .settings import prepare_xla

prepare_xla()

from . import defaults, loops  # noqa: E402
from .adapter import JaxAdapter  # noqa: E402

__all__ = ["JaxAdapter", "defaults", "loops"]
