"""The options that `run`, `verify` and `sweep` share."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from dropbench.execution.frameworks import FrameworkName, framework_names
from dropbench.execution.pool import PATIENCE
from dropbench.frozen import Frozen


class Options(Frozen):
    """Keyword arguments, named as on the command line."""

    frameworks: Any = None  # a list of names, or 'a,b'; by default those of torch, keras and mxnet that can run
    adapter: Any = None  # your own adapters; by default they run alone
    repeats: int | None = Field(default=None, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)
    jobs: PositiveInt | None = None
    out: Path | None = None
    overwrite: bool = False
    quick: bool = False
    timing: bool | Literal["all"] = True  # True times one variant of each experiment
    device: Literal["cpu", "cuda"] = "cpu"
    scheduler: str | None = None
    timeout: float = Field(default=PATIENCE, gt=0, le=1_000_000)
    progress: bool = False

    def named_frameworks(self) -> list[FrameworkName]:
        adapters = [self.adapter] if isinstance(self.adapter, str) else self.adapter  # a file's name may hold a comma
        return [*framework_names(self.frameworks), *framework_names(adapters)]

    def flags(self) -> list[str]:
        """The options that bear on the numbers, as they are typed."""
        values = {
            "--frameworks": ",".join(getattr(name, "__name__", str(name)) for name in self.named_frameworks()),
            "--repeats": self.repeats,
            "--seed": self.seed,
            "--device": None if self.device == "cpu" else self.device,
        }
        words = [word for flag, value in values.items() if value for word in (flag, str(value))]
        return [*words, "--quick"] if self.quick else words
