"""`verify train.py` and `compare a.py b.py`."""

from typing import Any

from dropbench.errors import UsageError
from dropbench.results.tables import Results


def verify_script(*scripts: Any, **options: Any) -> Results:
    raise UsageError("training scripts cannot be checked yet")


def compare_scripts(a: Any, b: Any, **options: Any) -> Results:
    raise UsageError("training scripts cannot be compared yet")
