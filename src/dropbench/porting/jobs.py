"""What runs beside a framework: in a worker for a file, and in the caller's process for a live model."""

from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dropbench.errors import UsageError
from dropbench.execution.job import Host, Job, run_file
from dropbench.frozen import Frozen
from dropbench.network import Array
from dropbench.porting.portable import Original, Portable

ROWS_AT_ONCE = 4096
DRAWS = 300


def _from_python(file: str, name: str) -> Any:
    try:
        module = run_file("user_model", file, Path(file).read_bytes())
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"running {file} raised {error!r}; keep training code under `if __name__ == '__main__':`"
        ) from None
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{file} has no {name!r}; it defines {', '.join(own) or 'no class or function'}")
    return getattr(module, name)


def _package(framework: str) -> Any:
    return Host(entry_points(group="dropbench.adapters")[framework].load()).framework


def _open(framework: str, model: Any, weights: str | None) -> Original:
    reader = _package(framework).reader
    if isinstance(model, str):
        file, _, name = model.rpartition(":")
        if not file.endswith(".py"):
            return reader.read(Path(model), weights and Path(weights))
        model = _from_python(file, name)
    if isinstance(model, reader.MODELS):
        return reader.wrap(model, weights and Path(weights))
    try:
        built = [model() for _ in range(1 if weights else 2)]
    except Exception as error:
        raise UsageError(
            f"calling it with no arguments raised {error!r}; name a function that builds the model"
        ) from None
    if not isinstance(built[0], reader.MODELS):
        raise UsageError(f"it gives a {type(built[0]).__name__}, not a {framework} model")
    first, *again = (reader.wrap(each, weights and Path(weights)) for each in built)
    for other in again:
        if not all(map(np.array_equal, first.describe().weights.values(), other.describe().weights.values())):
            raise UsageError("it builds an untrained network; give its trained weights with --weights")
    return first


def describe(host: Any, framework: str, model: Any, weights: str | None) -> dict[str, Any]:
    return _open(framework, model, weights).describe().model_dump()


def exercise(
    host: Any, framework: str, model: Any, weights: str | None, x: Array, gradient_weights: Array
) -> dict[str, Array]:
    """Outputs for all of `x`; and for its first rows, outputs twice more, gradients and whether training is random."""
    original = _open(framework, model, weights)
    network = original.describe()
    x = x.reshape(len(x), *network.input_shape)
    first = x[: len(gradient_weights)]

    def outputs(rows: Array, training: bool = False) -> Array:
        return np.array(original.outputs(rows.copy(), training)).reshape(len(rows), -1)

    # A mask that is shared by the batch may well repeat a few times.
    trained, draws = outputs(first, training=True), DRAWS * network.model.has("dropout")
    varies = any(not np.array_equal(trained, outputs(first, training=True)) for _ in range(draws))
    return {
        "outputs": np.concatenate([outputs(x[at : at + ROWS_AT_ONCE]) for at in range(0, len(x), ROWS_AT_ONCE)]),
        "twice": np.stack([outputs(first) for _ in range(2)]),
        "gradients": original.input_gradient(first.copy(), gradient_weights).reshape(len(first), -1),
        "training_varies": np.array(varies),
    }


def write(host: Any, framework: str, network: Portable) -> dict[str, Array]:
    """The files of a port, as bytes. The weights are saved by the very code that will load them."""
    writer = _package(framework).writer
    source = writer.source(network)
    with TemporaryDirectory() as folder:
        writer.save(run_file("written_model", str(Path(folder, "model.py")), source), network)
        files = {"model.py": source.encode()} | {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return {name: np.frombuffer(content, np.uint8) for name, content in files.items()}


class Found(Frozen):
    found: dict[str, Any]


class Ask(Job[Found]):
    question: str
    arguments: dict[str, Any]

    def run(self, host: Host | None) -> Found:
        if self.question == "write":
            return Found(
                found=write(host, self.arguments["framework"], Portable.model_validate(self.arguments["network"]))
            )
        return Found(found=(describe if self.question == "describe" else exercise)(host, **self.arguments))
