"""From a source to the model that it names, beside that model's framework."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NoReturn

from dropbench.errors import UsageError, brief
from dropbench.execution.job import run_file
from dropbench.execution.redirect import redirected
from dropbench.network import Array, Input, Shape
from dropbench.porting.agreement import reference_scores
from dropbench.porting.portable import Original, Portable, Slot
from dropbench.porting.sources import KEPT, Source, literal_arguments
from dropbench.results.kept import kept_network

PACKAGE = "user_package"


def package_of(framework: str) -> ModuleType:
    """Imported on demand, as a process can host only one framework."""
    try:
        match framework:
            case "torch":
                import dropbench.adapters.torch
            case "keras":
                import dropbench.adapters.keras
            case "mxnet":
                import dropbench.adapters.mxnet
            case "onnx":
                import dropbench.adapters.onnx
            case _:
                import dropbench.adapters.sklearn
    except ModuleNotFoundError as error:
        raise UsageError(f"{error.name} is not installed; install dropbench with the extra [{framework}]") from None
    return getattr(dropbench.adapters, framework)


def opened(source: Source) -> tuple[Original, Original | None]:
    """The model; and a second one, if code builds it without a weights file, to tell whether it is trained."""
    weights = Path(source.weights) if source.weights else None
    if source.framework == KEPT:
        return Kept(Path(str(source.path))), None
    reader = package_of(source.framework).reader
    if source.path and not source.name:
        return reader.read(Path(source.path), weights), None
    if isinstance(source.live, reader.MODELS):
        return reader.wrap(source.live, weights), None
    if source.path:
        with TemporaryDirectory() as folder, redirected(folder):  # a script must not overwrite what it once saved
            built = _built(source, _from_python(Path(source.path), str(source.name)), reader.MODELS)
    else:
        built = _built(source, source.live, reader.MODELS)
    originals = [reader.wrap(each, weights) for each in built]
    for original in originals:
        original.ours = True
    return originals[0], originals[1] if originals[1:] else None


def _from_python(file: Path, name: str) -> Any:
    """The file may import what lies beside it, also with `from . import`, and what lies in the working folder."""
    package = sys.modules[PACKAGE] = ModuleType(PACKAGE)
    package.__path__ = [str(file.parent)]
    sys.path += [str(file.parent), str(Path.cwd())]
    try:
        module = run_file(f"{PACKAGE}.user_model", str(file), file.read_bytes())
    except (Exception, SystemExit) as error:
        advice = "keep training code under `if __name__ == '__main__':`"
        raise UsageError(f"running {file.name} raised {type(error).__name__}: {brief(error)}; {advice}") from None
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        defined = ", ".join(own) or "no class or function"
        example = f"{file.name}:{own[0] if own else 'model'}"
        raise UsageError(f"{file.name} has no {name!r}; it defines {defined}. Name the model, as in {example}")
    return getattr(module, name)


def _built(source: Source, named: Any, models: tuple[type, ...]) -> list[Any]:
    if isinstance(named, models):
        if source.arguments:
            raise UsageError(f"{source.name} is a model already, and takes no arguments")
        return [named]
    arguments, options = literal_arguments(source.arguments or "")
    # The `load` of a port is known to read its weights.
    times = 1 if source.weights or source.name == "load" else 2
    try:
        built = [named(*arguments, **options) for _ in range(times)]
    except (Exception, SystemExit) as error:
        given = f"({source.arguments})" if source.arguments else "no arguments"
        advice = "give them as literals, as in file.py:Net(64, classes=10), or name a function that builds the model"
        takes = f"; it takes {inspect.signature(named)}" if isinstance(error, TypeError) and callable(named) else ""
        cause = f"calling it with {given} raised {type(error).__name__}: {brief(error)}"
        raise UsageError(f"{cause}{takes}; {advice}" if takes else cause) from None
    if not isinstance(built[0], models):
        raise UsageError(f"it gives a {type(built[0]).__name__}, not a {source.framework} model")
    return built


class Kept(Original):
    """The model that a sweep kept. No framework holds it, so the reference runs it, as it does for `predict`."""

    trains = False

    def __init__(self, folder: Path) -> None:
        model, weights = kept_network(folder)
        layers = [layer.replace(name=f"{layer.kind}_{index}") for index, layer in enumerate(model.layers)]
        gives = {
            "multiclass": "a logit for each of `model.classes_`",
            "binary": "one logit, for the second of `model.classes_`",
            "regression": "the standardized target, which `model.fitted.predicted(scores)` turns back",
        }[model.task]
        self.network = Portable(
            model=model.replace(layers=layers, parts=[Input(shape=(model.inputs,))]),
            weights=weights,
            inputs=(Slot(name="features", shape=(model.inputs,)),),
            outputs=(Slot(name="scores", shape=(model.widths[-1],)),),
            usage=f"It takes encoded features, which the sweep's `model.transform(rows)` gives. It gives {gives}.",
        )

    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        if shapes and list(shapes) != [self.network.inputs[0].shape]:
            raise UsageError(f"it takes rows of {self.network.model.inputs} encoded features")
        return self.network

    def outputs(self, inputs: list[Array]) -> list[Array]:
        return [reference_scores(self.network, inputs[0])]

    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> NoReturn:
        raise NotImplementedError("the reference cannot be held to itself")
