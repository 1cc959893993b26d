"""What runs beside a framework: in a worker for a file, and in the caller's process for a live model."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dropbench.errors import UsageError
from dropbench.execution.job import Host, Job, run_file
from dropbench.frozen import Frozen
from dropbench.judge.findings import Check
from dropbench.network import Array, Shape
from dropbench.porting.generating import rows_within
from dropbench.porting.holding import Holding, flat
from dropbench.porting.layout import in_layout
from dropbench.porting.memory import release_after
from dropbench.porting.opening import opened, package_of
from dropbench.porting.portable import Original, Portable, ShapeNeeded
from dropbench.porting.sources import Source

QUANTILES = np.linspace(0, 1, 65)


class Reading(Frozen):
    network: Portable | None = None
    trains: bool = True
    needs_shape: str = ""  # why there is no network


class Read(Job[Reading]):
    """The host keeps the model for the jobs that follow, which are about its latest reading."""

    source: Source
    shapes: list[Shape] | None

    def run(self, host: Host) -> Reading:
        if host.kept.get("source") != self.source.key:
            host.kept["original"], host.kept["twin"] = opened(self.source)
            host.kept["source"] = self.source.key
        original: Original = host.kept["original"]
        try:
            host.kept["network"] = network = original.describe(self.shapes)
        except ShapeNeeded as error:
            return Reading(needs_shape=str(error))
        if twin := host.kept["twin"]:
            again = twin.describe([slot.shape for slot in network.inputs]).weights
            if not all(map(np.array_equal, network.weights.values(), again.values())):
                raise UsageError("it builds an untrained network; give its trained weights with --weights")
            host.kept["twin"] = None
        release_after(network)
        return Reading(network=network, trains=original.trains)


class Held(Frozen):
    checks: list[Check]


class Hold(Job[Held]):
    label: str
    own_rows: Array

    def run(self, host: Host) -> Held:
        holding = Holding(host.kept["original"], host.kept["network"], self.label, lambda: host.tick(None))
        with np.errstate(all="ignore"):
            return Held(checks=holding.checks(self.own_rows))


class Outputs(Frozen):
    scores: Array  # (rows, outputs)


class RunModel(Job[Outputs]):
    """The usual call, on one row, then on three, and then on many at a time."""

    x: Array

    def run(self, host: Host) -> Outputs:
        original, network, found = host.kept["original"], host.kept["network"], []
        at_once = rows_within(1e8, network, 1, 4096)
        for rows in filter(len, np.split(self.x, [1, *range(4, len(self.x), at_once)])):
            host.tick(None)
            found.append(flat(original.outputs(network.as_given(rows)), len(rows)))
        return Outputs(scores=np.concatenate(found))


class Profiles(Frozen):
    quantiles: dict[int, Array]


class Profile(Job[Profiles]):
    """The quantiles of each layer's output, which are the same in any layout."""

    x: Array

    def run(self, host: Host) -> Profiles:
        outputs = host.kept["original"].trace(host.kept["network"].as_given(self.x), None).outputs
        seen = {place: each for place, each in enumerate(outputs) if each is not None}
        return Profiles(quantiles={place: np.quantile(each.astype(float), QUANTILES) for place, each in seen.items()})


class Written(Frozen):
    files: dict[str, Array]  # of bytes


class Write(Job[Written]):
    """The weights are saved by the very code that will load them."""

    framework: str
    network: Portable

    def run(self, host: Host) -> Written:
        writer = package_of(self.framework).writer
        network = in_layout(self.network.replace(model=self.network.as_it_trains), writer.CHANNELS_LAST)
        source = writer.source(network)
        if network.usage:
            source = source.replace('"""\n', f'\n\n{network.usage}\n"""\n', 1)
        with TemporaryDirectory() as folder:
            writer.save(run_file("written_model", str(Path(folder, "model.py")), source), network)
            files = {"model.py": source.encode()} | {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        release_after(network)
        return Written(files={name: np.frombuffer(content, np.uint8) for name, content in files.items()})
