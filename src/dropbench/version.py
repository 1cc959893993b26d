"""The release, and where its code lies."""

from importlib.util import find_spec
from pathlib import Path

VERSION = "0.3.0"


def own_folders() -> list[Path]:
    """In a checkout, the adapters lie apart from the rest."""
    adapters = find_spec("dropbench.adapters")
    return [Path(__file__).parent, *map(Path, (adapters.submodule_search_locations or ()) if adapters else ())]
