"""`port` and `compare`."""

import re
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from dropbench import store
from dropbench.checks.verdicts import Check
from dropbench.errors import JobError, UsageError
from dropbench.porting import jobs
from dropbench.porting.differences import Side, check_structure
from dropbench.porting.portable import Portable
from dropbench.porting.proof import generated_inputs, prove
from dropbench.reporting.page import write_report
from dropbench.results import Results
from dropbench.spec import Array
from dropbench.workers.frameworks import DEFAULT_FRAMEWORKS, Framework, parse_frameworks
from dropbench.workers.messages import pack
from dropbench.workers.pool import Pool

FORMS = "give *-symbol.json (MXNet), a .keras or .h5 file (Keras), or file.py:name (PyTorch)"
WEIGHTS_ALONE = {
    **dict.fromkeys(
        (".pt", ".pth", ".safetensors", ".ckpt", ".bin"), "give the class as file.py:name, and this file with --weights"
    ),
    ".params": "give the *-symbol.json that was saved with it; from Gluon, write both with export()",
    ".weights.h5": "give what model.save('model.keras') writes, or file.py:name with this file as --weights",
}


class Source(NamedTuple):
    """A model as its owner named it."""

    label: str
    framework: str
    model: Any  # a path, 'file.py:name', or a live model
    weights: str | None = None


class Bench(Pool):
    """Workers for models in files. A live model is used where it is."""

    def __init__(self, frameworks: str | Sequence[str]) -> None:
        super().__init__()
        own = frameworks.split(",") if frameworks and isinstance(frameworks, str) else frameworks
        self.frameworks: dict[str, Framework] = {
            each.target: each for each in (*parse_frameworks(DEFAULT_FRAMEWORKS), *parse_frameworks(own))
        }

    def framework(self, source: Source) -> Framework:
        """Each model has a process of its own. In a shared one, `import layers` would give both one module."""
        return self.frameworks[source.framework].replace(label=source.label)

    def start(self, sources: list[Source]) -> dict[str, dict[str, str]]:
        def versions(source: Source) -> tuple[str, dict[str, str]]:
            try:
                return source.framework, self.describe(self.framework(source))["versions"]
            except (UsageError, JobError) as error:
                raise UsageError(f"{source.framework} cannot run: {error}") from None

        threads = ThreadPoolExecutor()
        try:
            return dict(threads.map(versions, sources))
        finally:
            threads.shutdown(wait=False)

    def defaults(self, source: Source) -> dict[str, str]:
        return self.call(self.framework(source), "probes:measure", {"name": source.framework})["defaults"]

    def ask(self, source: Source, job: str, **arguments: Any) -> Any:
        arguments |= {"framework": source.framework, "model": source.model, "weights": source.weights}
        try:
            if not isinstance(source.model, str):
                return getattr(jobs, job)(None, **arguments)
            return self.call(self.framework(source), f"porting.jobs:{job}", arguments)
        except UsageError as error:
            raise UsageError(f"{source.label}: {error}") from None

    def side(self, source: Source) -> Side:
        return Side(source.label, Portable.model_validate(self.ask(source, "describe")))


def port(
    model: Any,
    to: str,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    data: Any = None,
    frameworks: str | Sequence[str] = (),
    overwrite: bool = False,
) -> Results:
    """Write `model` for the framework `to`, as model.py and a weights file, and prove the written file against it."""
    if to not in DEFAULT_FRAMEWORKS:
        raise UsageError(f"--to: choose from {', '.join(DEFAULT_FRAMEWORKS)}, not {to!r}")
    source, ported = _source(model, weights), Source(f"the {to} port", to, None)
    command = ["port", _typed(model), "--to", to, *_flags(weights=[weights], data=[data])]
    with Bench(frameworks) as bench:
        manifest = _manifest("port", command, bench.start([source, ported]), [source, ported])
        original = bench.side(source)
        own_rows = _own_rows(data, original.network)
        written = bench.call(
            bench.framework(ported), "porting.jobs:write", {"framework": to, "network": original.network}
        )
        files = {name: content.tobytes() for name, content in written.items()}
        with store.claimed(out, "port") as folder:
            paths = [str((folder / name).resolve()) for name in files]
            if source.weights in paths or str(source.model).rpartition(":")[0] in paths:
                raise UsageError(f"the port would overwrite the model that it reads in {folder}; choose another --out")
            store.begin(folder, manifest, overwrite, files)
            ported = ported._replace(model=f"{(folder / 'model.py').resolve()}:load")
            checks, notes = _compare(bench, [source, ported], [original, bench.side(ported)], own_rows)
            notes.insert(0, f"Wrote {' and '.join(str(folder / name) for name in files)}.")
            return _finish(folder, manifest, checks, notes + _other_defaults(bench, source, ported))


def compare(
    a: Any,
    b: Any,
    out: str | Path | None = None,
    *,
    weights: Any = (),
    data: Any = None,
    frameworks: str | Sequence[str] = (),
    overwrite: bool = False,
) -> Results:
    """Say whether two models are the same network. `weights` has a file for each, or for the one that needs it."""
    files = [weights] if isinstance(weights, str | Path) else list(weights)
    sources = [_source(model, own) for model, own in zip((a, b), _assigned(files, [a, b]), strict=True)]
    if sources[0].label == sources[1].label:
        sources = [
            source._replace(label=f"{letter} ({source.label})") for letter, source in zip("AB", sources, strict=True)
        ]
    with Bench(frameworks) as bench:
        versions = bench.start(sources)
        sides = list(map(bench.side, sources))
        checks, notes = _compare(bench, sources, sides, _own_rows(data, sides[0].network))
    command = ["compare", _typed(a), _typed(b), *_flags(weights=files, data=[data])]
    manifest = _manifest("compare", command, versions, sources)
    with store.claimed(out, "compare") as folder:
        store.begin(folder, manifest, overwrite, {})
        return _finish(folder, manifest, checks, notes)


def _typed(model: Any) -> str:
    return str(model) if isinstance(model, str | Path) else f"<{type(model).__name__} in memory>"


def _flags(**options: list[Any]) -> list[str]:
    return [
        word
        for name, values in options.items()
        for value in values
        if value is not None
        for word in (f"--{name}", _typed(value))
    ]


def _source(model: Any, weights: str | Path | None = None) -> Source:
    if weights and not Path(weights).is_file():
        raise UsageError(f"--weights: there is no file {weights}")
    weights = str(Path(weights).resolve()) if weights else None
    if not isinstance(model, str | Path):
        kind = model if isinstance(model, type) else type(model)
        packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
        if not (found := [name for name in ("keras", "mxnet", "torch") if name in packages]):
            raise UsageError(f"a {kind.__name__} is not a PyTorch, Keras 3 or MXNet model")
        return Source(kind.__name__, found[0], model, weights)
    named = re.fullmatch(r"(.+\.py):(\w+)", str(model))
    path, name = (Path(named[1]), named[2]) if named else (Path(model), "load")
    if path.is_dir():
        path = next(iter([*path.glob("model.py"), *path.glob("*symbol.json")]), path)
    if not path.is_file():
        raise UsageError(f"there is no model at {model}; {FORMS}")
    label, lowered = Path(model).name or str(model), path.name.lower()
    if lowered.endswith(".py"):
        imported = re.findall(
            r"^\s*(?:import|from) (torch|keras|tensorflow|mxnet)", path.read_text(errors="replace"), re.M
        )
        framework = "torch" if "torch" in imported or not imported else imported[0].replace("tensorflow", "keras")
        return Source(label, framework, f"{path.resolve()}:{name}", weights)
    for ending, advice in WEIGHTS_ALONE.items():
        if lowered.endswith(ending):
            raise UsageError(f"{path} holds weights, but not the architecture; {advice}")
    if not lowered.endswith((".json", ".keras", ".h5", ".hdf5")):
        raise UsageError(f"{path} is not a kind of model that can be read; {FORMS}")
    return Source(label, "mxnet" if lowered.endswith(".json") else "keras", str(path.resolve()), weights)


def _assigned(files: list[Any], models: list[Any]) -> list[Any]:
    if len(files) in (0, 2):
        return files or [None, None]
    framework = "mxnet" if str(files[0]).endswith(".params") else "keras" if str(files[0]).endswith(".h5") else "torch"
    # A folder that `port` wrote loads its own weights.
    takers = [
        _source(model).framework == framework and not (Path(_typed(model)).is_dir() or _typed(model).endswith(":load"))
        for model in models
    ]
    if len(files) > 2 or sum(takers) != 1:
        raise UsageError('--weights: give it twice, for each model in order ("" for a model that needs none)')
    return [files[0] if takes else None for takes in takers]


def _own_rows(data: Any, network: Portable) -> Array:
    width = network.model.inputs
    if isinstance(data, str | Path):
        data = entry_points(group="dropbench.inputs")["file"].load()(Path(data), width)
    try:
        rows = np.asarray(np.empty((0, width)) if data is None else data, np.float32)
        rows = rows.reshape(len(rows), width)
    except (TypeError, ValueError):
        raise UsageError(f"--data needs {width} numbers in each row, which the model takes") from None
    if not (finite := np.isfinite(rows).all(1)).all():
        raise UsageError(
            f"--data: row {finite.argmin() + 1} has a missing or infinite value; give the inputs as the model gets them"
        )
    return rows


def _compare(
    bench: Bench, sources: list[Source], sides: list[Side], own_rows: Array
) -> tuple[list[list[Check]], list[str]]:
    notes = [f"{side.label}: {note}." for side in sides for note in side.network.notes]
    if len({(side.network.model.inputs, side.network.model.widths[-1]) for side in sides}) > 1:
        cause = "the models differ in the number of inputs or outputs"
        skipped = [
            Check(check=name, status="skipped", cause=cause)
            for name in ("same_predictions", "same_gradients", "inference_dropout")
        ]
        return [[], check_structure(*sides) + skipped], notes
    x, delta = generated_inputs(sides[0].network)
    x = np.concatenate([x, own_rows])
    ran = [bench.ask(source, "exercise", x=x, gradient_weights=delta) for source in sources]
    with np.errstate(all="ignore"):
        checks, compared = prove(sides, ran, x, delta)
    return checks, compared + notes


def _other_defaults(bench: Bench, source: Source, ported: Source) -> list[str]:
    old, new = map(bench.defaults, (source, ported))
    differing = [name for name in old if old[name] != new.get(name, old[name]) and name != "Weight layout"]
    heading = f"If you go on training, these defaults change ({source.framework} → {ported.framework}):"
    return [heading, *(f"- {name}: {old[name]} → {new[name]}" for name in differing)] if differing else []


def _manifest(
    kind: Any, command: list[str], versions: dict[str, dict[str, str]], sources: list[Source]
) -> store.Manifest:
    entries = [
        store.JobEntry(key=uuid4().hex, kind="verify", framework=source.framework, experiment=source.label)
        for source in sources
    ]
    return store.Manifest(kind=kind, command=shlex.join(["dropbench", *command]), frameworks=versions, jobs=entries)


def _finish(folder: Path, manifest: store.Manifest, checks: list[list[Check]], notes: list[str]) -> Results:
    for job, found in zip(manifest.jobs, checks, strict=True):
        store.write_whole(store.job_path(folder, job.key), pack({"checks": found}))
    store.write_manifest(folder, manifest.replace(notes=notes))
    return write_report(folder)
