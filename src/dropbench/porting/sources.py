"""How users name a model and its weights."""

import ast
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import Field

from dropbench.errors import UsageError
from dropbench.execution import store
from dropbench.execution.frameworks import FRAMEWORK_OF_MODULE
from dropbench.frozen import Frozen
from dropbench.paths import did_you_mean, no_file

FORMS = "give *-symbol.json (MXNet), a .keras or .h5 file (Keras), an .onnx file, or file.py:name (your own code)"
PACKAGES = FRAMEWORK_OF_MODULE | {"sklearn": "sklearn"}
BUILT_ON = {"torchvision": "torch", "timm": "torch", "transformers": "torch", "gluoncv": "mxnet"}
KEPT = "numpy"  # what stands for the framework of the model that a sweep kept
HDF5 = b"\x89HDF"
WEIGHTS_ALONE = {
    (".pt", ".pth", ".safetensors", ".ckpt", ".bin"): "give the class as file.py:name, and this file with --weights",
    (".params",): "give the *-symbol.json that was saved with it, or file.py:name with this file as --weights",
    (".weights.h5",): "give what model.save('model.keras') writes, or file.py:name with this file as --weights",
}


class Source(Frozen):
    """A model as its owner named it."""

    label: str
    framework: str
    path: str | None = None
    name: str | None = None  # within a Python file
    arguments: str | None = None  # of a call to that name, as they were typed
    live: Any = None
    weights: str | None = None
    key: str = Field(default_factory=lambda: uuid4().hex)

    @property
    def files(self) -> list[str]:
        """What it is read from. The model.py of a port loads the weights beside it."""
        named = [path for path in (self.path, self.weights) if path]
        if self.path and Path(self.path).name == "model.py":
            folder = Path(self.path).parent
            with suppress(UsageError):  # it is not a port
                named += [str(folder / name) for name in store.read_manifest(folder).files if name not in store.DERIVED]
        return named


def as_typed(model: Any) -> str:
    return str(model) if isinstance(model, str | Path) else f"<{type(model).__name__} in memory>"


def literal_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """What stands between a call's brackets. Nothing in it is run."""
    try:
        call: Any = ast.parse(f"model({text})", mode="eval").body
        if isinstance(call.func, ast.Name) and all(each.arg for each in call.keywords):
            return list(map(ast.literal_eval, call.args)), {k.arg: ast.literal_eval(k.value) for k in call.keywords}
    except (SyntaxError, ValueError, AttributeError, TypeError):
        pass
    raise UsageError(f"the arguments ({text}) must be literals, as in Net(64, kind='wide'); or name a function instead")


def parse_source(model: Any, weights: str | Path | None = None) -> Source:
    if weights and not Path(weights).is_file():
        if ".py:" in str(weights):
            raise UsageError(f"--weights takes the file of weights; give {weights} as the model")
        raise UsageError(f"--weights: {no_file(Path(weights))}")
    weights = str(Path(weights).resolve()) if weights else None
    if not isinstance(model, str | Path):
        kind = model if isinstance(model, type) else type(model)
        packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
        if not (found := [name for name in ("keras", "mxnet", "torch", "sklearn") if name in packages]):
            advice = "; load these weights into their model, and give that" if isinstance(model, dict) else ""
            raise UsageError(f"the {kind.__name__} is not a PyTorch, Keras 3, MXNet or scikit-learn model{advice}")
        return Source(label=kind.__name__, framework=found[0], live=model, weights=weights)
    named = re.fullmatch(r"(.+?\.py):(\w+)\s*(?:\((.*)\))?", str(model), re.DOTALL)
    path, name, arguments = (Path(named[1]), named[2], named[3]) if named else (Path(model), "load", None)
    label = f"{path.name}:{name}" if named else path.resolve().name
    if path.is_dir():
        inside = [*path.glob("model.py"), *path.glob("*symbol.json")]
        if not inside and (path / store.MANIFEST).is_file():
            return Source(label=label, framework=KEPT, path=str(path.resolve()), weights=weights)
        if len(inside) > 1 and inside[0].suffix != ".py":
            raise UsageError(f"{model} holds several models; name one, such as {inside[0]}")
        path = next(iter(inside), path)
    if not path.is_file():
        raise UsageError(f"there is no model at {model}" + (did_you_mean(path) or f"; {FORMS}"))
    named_file = partial(Source, label=label, path=str(path.resolve()), weights=weights)
    if path.suffix.lower() != ".py":
        return named_file(framework=_of_file(path))
    literal_arguments(arguments or "")
    return named_file(framework=_of_code(path, name, weights), name=name, arguments=arguments)


def _of_file(path: Path) -> str:
    name = path.name.lower()
    if is_torchscript(path):
        return "torch"
    for endings, advice in WEIGHTS_ALONE.items():
        if name.endswith(endings):
            raise UsageError(f"{path} holds weights, but not the architecture; {advice}")
    with path.open("rb") as file:
        beginning = file.read(4096)
    if name.endswith(".json"):
        return "keras" if b'"class_name"' in beginning else "mxnet"
    if name.endswith((".keras", ".h5", ".hdf5")) or beginning.startswith(HDF5):
        return "keras"
    if name.endswith(".onnx"):
        return "onnx"
    raise UsageError(f"{path} is not a kind of model that can be read; {FORMS}")


def is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _of_weights(file: str) -> str:
    return "mxnet" if file.endswith(".params") else "keras" if file.endswith((".h5", ".hdf5", ".keras")) else "torch"


def _of_code(path: Path, name: str, weights: str | None) -> str:
    """The framework that the file imports. Of several, the one that `name` uses, or else that of its weights."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not valid Python: {error}") from None
    imported = dict(_imports(tree, path.parent, {path}))
    definitions = [node for node in tree.body if name in _defined(node)]
    names = [node.id for each in definitions for node in ast.walk(each) if isinstance(node, ast.Name)]
    used = [imported[each] for each in names if each in imported]
    own = [framework for each in definitions for _, framework in _imports(each, path.parent, {path})]
    found = [*own, *used, *imported.values()]
    if weights and (_of_weights(weights) in found or not found):
        return _of_weights(weights)
    return next(iter(sorted(found, key=lambda framework: framework == "sklearn")), "torch")


def _defined(node: ast.stmt) -> list[str]:
    return [getattr(node, "name", ""), *(getattr(target, "id", "") for target in getattr(node, "targets", ()))]


def _imports(tree: ast.AST, folder: Path, seen: set[Path]) -> Iterator[tuple[str, str]]:
    """Each name that is bound to a framework, also through the modules beside the file."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = getattr(node, "module", None) or alias.name
            bound, beside = alias.asname or alias.name.partition(".")[0], folder / f"{module.replace('.', '/')}.py"
            if framework := (PACKAGES | BUILT_ON).get(module.partition(".")[0]):
                yield bound, framework
            elif beside.is_file() and beside not in seen:
                try:
                    inner = ast.parse(beside.read_bytes())
                except (SyntaxError, ValueError):
                    continue  # running the file will say so
                yield from ((bound, framework) for _, framework in _imports(inner, folder, seen | {beside}))


def assign_weights(files: list[Any], models: list[Any]) -> list[Any]:
    if len(files) in (0, 2):
        return files or [None, None]
    sources = [parse_source(model, files[0]) for model in models]
    takers = [source.framework == _of_weights(str(files[0])) and source.name != "load" for source in sources]
    if len(files) > 2 or sum(takers) != 1:  # a folder that `port` wrote loads its own weights
        raise UsageError('--weights: give it twice, for each model in order ("" for a model that needs none)')
    return [files[0] if takes else None for takes in takers]
