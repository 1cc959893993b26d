"""`dropbench time`: one network over a grid of widths and batch sizes, in every loop."""

from collections.abc import Iterable
from itertools import product
from typing import Any, get_args

from dropbench.datasets.loading import load_dataset
from dropbench.errors import UsageError
from dropbench.loop import LoopName
from dropbench.named import ExperimentName, named_experiment
from dropbench.network import Model
from dropbench.reporting.page import write_report
from dropbench.results.tables import Results
from dropbench.running.options import Options
from dropbench.running.rounds import Method, hidden_width, last_with_dropout
from dropbench.running.runner import Request, executed
from dropbench.running.study import Study
from dropbench.study.experiment import Experiment, Recipe

WIDTHS, BATCHES = (32, 128, 512), (16, 256)
MOST_POINTS = 100
Several = str | int | Iterable[Any] | None  # text may list several, as '16,256'


def time(
    *experiment: ExperimentName,
    variant: str | None = None,
    width: Several = None,
    batch: Several = None,
    loops: Several = None,
    **options: Any,
) -> Results:
    """Time an experiment's network (by default MNIST's) in each framework and loop. The table is `timings`.

    The options are those of the command line: see `dropbench time --help`.
    """
    if len(experiment) > 1:
        raise UsageError("time takes one experiment; run it once for each")
    parsed, method = Options.parse(options), Method(loops=_loops(loops), is_grid=True)
    widths, batches = _sizes("--width", width), _sizes("--batch", batch)
    given = named_experiment(experiment[0] if experiment else "mnist")
    study = Study(given, load_dataset(given.data), parsed.seed)
    if variant not in (None, *given.variants):
        raise UsageError(f"--variant: {given.name} has no {variant!r}; choose from {', '.join(given.variants)}")
    grid = _grid(study, variant or last_with_dropout(study.models), widths, batches)
    words = ["time", *(f"{each.name}.toml" if isinstance(each, Experiment) else str(each) for each in experiment)]
    for flag, value in {
        "--variant": variant and [variant],
        "--width": width,
        "--batch": batch,
        "--loops": loops,
    }.items():
        words += [flag, ",".join(_listed(value))] if value else []
    with executed(Request("time", words, [grid], parsed, data=study.data, method=method)) as folder:
        results = write_report(folder)
    if results.ok and results.timings.empty:
        raise UsageError("nothing could be timed: these frameworks have none of these loops; leave out --loops")
    return results


def _listed(given: Several) -> list[str]:
    parts = given if isinstance(given, Iterable) and not isinstance(given, str) else str(given).split(",")
    return list(dict.fromkeys(str(part).strip() for part in parts))


def _sizes(flag: str, given: Several) -> list[int]:
    if given is None:
        return []
    if not all(part.isdecimal() and int(part) for part in _listed(given)):
        raise UsageError(f"{flag}: give whole numbers above 0, as in {flag} 16,256 (got {given!r})")
    return sorted(set(map(int, _listed(given))))


def _loops(given: Several) -> Any:
    known = get_args(LoopName)
    wanted = known if given is None else _listed(given)
    if not wanted or not set(wanted) <= set(known):
        raise UsageError(f"--loops: choose from {', '.join(known)} (got {given!r})")
    return tuple(name for name in known if name in wanted)


def _grid(study: Study, variant: str, widths: list[int], batches: list[int]) -> Experiment:
    """An experiment with a variant for each point. One with dropout has the same without it as its control."""
    recipe, model, rows = study.recipes[variant], study.models[variant], study.splits.training_rows((0, 0))
    if widths and hidden_width(model) is None:
        raise UsageError(f"--width: {study.experiment.name} has no hidden layer to widen; leave it out")
    if batches and batches[-1] > rows:
        raise UsageError(f"--batch: {study.experiment.name} trains on {rows:,} rows, so a batch can hold no more")
    # A network that is listed layer by layer keeps its own widths, unless others are asked for.
    every_width: Iterable[int | None] = widths or (WIDTHS if recipe.network.hidden else [None])
    points = list(product(every_width, batches or sorted({min(size, rows) for size in BATCHES})))
    if len(points) > MOST_POINTS:
        raise UsageError(f"--width and --batch give {len(points)} networks, and {MOST_POINTS} is the most; give fewer")
    variants: dict[str, dict[str, Any]] = {}
    for width, batch in points:
        name = f"width {width}, batch {batch}" if width else f"batch {batch}"
        own = _resized(recipe, model, width, batch)
        variants[name] = own
        if model.has("dropout"):
            variants[name] = own | {"control": f"{name}, no dropout"}
            variants[f"{name}, no dropout"] = own | {"network": _without_dropout(own["network"], model)}
    fields = study.experiment.model_dump(include={"name", "data", "split"}, exclude_unset=True) | recipe.model_dump()
    description = f"The variant {variant}, resized."
    return Experiment.parse(fields | {"description": description, "variants": variants}, "--width")


def _resized(recipe: Recipe, model: Model, width: int | None, batch: int) -> dict[str, Any]:
    network: dict[str, Any] = {"hidden": [width] * len(recipe.network.hidden)} if width else {}
    if recipe.network.layers:
        layers = [layer.model_dump(exclude_defaults=True) | {"kind": layer.kind} for layer in recipe.network.layers]
        sized = [(index, key) for index, layer in enumerate(layers) for key in ("units", "filters") if key in layer]
        for index, key in sized[:-1] if width else ():
            if index not in model.heads:
                layers[index][key] = width
        network = {"layers": layers}
    # A step's time owes nothing to the rate, but a wider network or a smaller batch may diverge at the one given.
    gentler = min(1, batch / model.batch_size) * min(1, (hidden_width(model) or 1) / (width or 1))
    optimizer = {"learning_rate": recipe.optimizer.learning_rate * gentler}
    return {"network": network, "optimizer": optimizer, "training": {"batch_size": batch}}


def _without_dropout(network: dict[str, Any], model: Model) -> dict[str, Any]:
    if "layers" not in network:
        return network | {"dropout": 0.0, "input_dropout": 0.0}
    # At rate 0 a layer stays in the graph, for others to name, and draws nothing.
    layers = list(network["layers"])
    for index in model.noise:
        links = {key: value for key, value in layers[index].items() if key in ("name", "inputs")}
        layers[index] = {"kind": "dropout", "rate": 0.0} | links
    return {"layers": layers}
