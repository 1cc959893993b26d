"""The checks of a pair: that both graphs are the same, and that both real models give the same outputs."""

from typing import NamedTuple

import numpy as np

from dropbench.judge.findings import Cause, Check, judged, skipped
from dropbench.network import Array
from dropbench.porting.agreement import WITHOUT_FORMULA, agreement
from dropbench.porting.generating import fitted_to, generated, rows_within
from dropbench.porting.holding import SWITCHED_OFF
from dropbench.porting.in_training import folding, training_differences
from dropbench.porting.jobs import Hold, Profile, RunModel
from dropbench.porting.notes import layout_notes, row_notes
from dropbench.porting.pairing import Difference, Pairing, Side
from dropbench.porting.portable import Remark
from dropbench.porting.sources import KEPT, Source
from dropbench.porting.workers import Workers
from dropbench.reporting.phrases import first_few

MOST_NAMED = 6
UNEXPLAINED = Cause("the layers look alike, and yet the results differ", "", "unknown")


class Proof(NamedTuple):
    checks: list[list[Check]]  # of each model, with those of the pair under the second
    notes: list[str]


def hold(workers: Workers, source: Source, own_rows: Array) -> list[Check]:
    if source.framework == KEPT:
        return []
    return workers.run(source, Hold(label=source.label, own_rows=own_rows[:32])).checks


def prove(
    workers: Workers, sources: list[Source], pairing: Pairing, held: list[list[Check]], own_rows: Array, is_port: bool
) -> Proof:
    if is_port and not _takes_and_gives_alike(pairing):
        unlike = f"{pairing.b.label} does not take and give what {pairing.a.label} does"
        pairing.differences.append(Difference("other_signature", "", unlike))
    layers, layouts = _same_layers(pairing), [] if is_port else list(layout_notes(pairing))
    notes = [f"{each}." for each in layouts if layers.status != "pass"]
    if layouts and layers.status == "pass":
        layers = layers.because(Cause("; ".join(layouts), "", "layout"))
    checks = [layers]
    if pairing.a.trains and pairing.b.trains:
        checks.append(_same_training(pairing, is_port))
        if checks[-1].status == "pass":
            sides = zip(held, (pairing.a, pairing.b), strict=True)
            held = [[_as_meant(check, side) for check in own] for own, side in sides]
    elif any(pairing.folded):
        notes.append(f"{folding(pairing)}.")
    if pairing.columns is None or pairing.scores is None:
        checks.append(skipped("same_predictions", "the models differ in the number of inputs or outputs"))
    elif any(each.status == "fail" and each.check.startswith("inference") for own in held for each in own):
        checks.append(skipped("same_predictions", "a model's outputs are random, so they cannot be compared"))
    else:
        x = _shared_rows(pairing, own_rows)
        ours, theirs = workers.both(
            sources[1],
            lambda: workers.run(sources[0], RunModel(x=x)).scores,
            lambda: workers.run(sources[1], RunModel(x=x[:, pairing.columns])).scores,
        )
        theirs = theirs[:, np.argsort(pairing.scores)]
        cause = layers.whole_cause if layers.status == "fail" else UNEXPLAINED
        with np.errstate(all="ignore"):
            predictions = agreement("same_predictions", pairing.a.network, x, ours, theirs, cause)
        if predictions.status == "fail" and cause is UNEXPLAINED:
            failures = [each.whole_cause for own in held for each in own if each.status == "fail"]
            cause = failures[0] if failures else _by_values(workers, sources, pairing, x[:2])
            predictions = predictions.because(cause)
        checks.append(predictions)
        notes[:0] = row_notes(pairing, ours, theirs, len(own_rows))
    return Proof([held[0], checks + held[1]], notes)


def _as_meant(check: Check, side: Side) -> Check:
    """`base(x, training=False)` is Keras's own recipe for transfer learning, and no fault if both models follow it."""
    if check.cause_id != SWITCHED_OFF or side.framework != "keras":
        return check
    return check.replace(status="convention", cause=f"{side.label} calls this dropout with training=False", fix="")


def _takes_and_gives_alike(pairing: Pairing) -> bool:
    a, b = pairing.a.network, pairing.b.network
    shapes = [[sorted(slot.shape for slot in slots) for slots in (each.inputs, each.outputs)] for each in (a, b)]
    return shapes[0] == shapes[1] and not (pairing.inputs_moved or pairing.outputs_moved)


def _shared_rows(pairing: Pairing, own_rows: Array) -> Array:
    """Generated rows that both models can take, and then the user's."""
    a, b, random = pairing.a.network, pairing.b.network, np.random.default_rng(1)
    x = generated(a, rows_within(2e7, a, 4, 512), random)
    is_whole = (x % 1 == 0).all(0)[pairing.columns]
    theirs = fitted_to(b, x[:, pairing.columns], random)
    x[:, pairing.columns] = np.where(is_whole, np.minimum(x[:, pairing.columns], theirs.max(0)), theirs)
    return np.concatenate([x, own_rows])


def _all_named(check: str, differences: list[Difference]) -> Check:
    named = differences[:MOST_NAMED]
    cause = "; also, ".join(each.cause for each in named)
    cause += f"; and {len(differences) - MOST_NAMED} more differences" if differences[MOST_NAMED:] else ""
    fix = "; ".join(dict.fromkeys(each.fix for each in named if each.fix))
    ids = " ".join(dict.fromkeys(each.id for each in differences))
    return judged(check, len(differences), 0, cause, fix, ids, where=named[0].where if named else "")


def _unproven(check: str, obstacles: list[tuple[str, Remark]]) -> Check:
    named = first_few([f"in {label}, {remark}" for label, remark in obstacles], MOST_NAMED, "; ")
    cause = f"all else is the same, but this cannot be compared: {named}"
    return skipped(check, cause, "unknown_layer", where=obstacles[0][1].layer)


def _obstacles(pairing: Pairing, in_training: bool) -> list[tuple[str, Remark]]:
    sides = (pairing.a, pairing.b)
    return [(side.label, each) for side in sides for each in side.network.obstacles if each.in_training == in_training]


def _same_layers(pairing: Pairing) -> Check:
    if (obstacles := _obstacles(pairing, in_training=False)) and not pairing.differences:
        return _unproven("same_layers", obstacles)
    return _all_named("same_layers", pairing.differences)


def _same_training(pairing: Pairing, is_port: bool) -> Check:
    a, b, differences = pairing.a, pairing.b, training_differences(pairing)
    obstacles = _obstacles(pairing, in_training=True)
    only_in_one = obstacles if len({label for label, _ in obstacles}) == 1 else []
    if a.framework == b.framework and not is_port:  # another framework keeps these in its training script
        for has, lacks in ((a, b), (b, a)):
            others = [remark.what for remark in lacks.network.extras]
            for remark in has.network.extras:
                if remark.what in others:
                    others.remove(remark.what)
                else:
                    only_in_one = [*only_in_one, (has.label, remark)]
    differences += [Difference("only_in_one", each.layer, f"only in {label}, {each}") for label, each in only_in_one]
    if obstacles and not differences:
        return _unproven("training_settings", obstacles)
    return _all_named("training_settings", differences)


def _by_values(workers: Workers, sources: list[Source], pairing: Pairing, x: Array) -> Cause:
    """Where the graphs cannot tell, the first pair of layers whose values differ does."""
    if KEPT in (source.framework for source in sources):
        return UNEXPLAINED
    rows = (x, x[:, pairing.columns])
    ours, theirs = (workers.run(each, Profile(x=own)).quantiles for each, own in zip(sources, rows, strict=True))
    since = ""
    for stretch in pairing.stretches:
        unknown = [node.name for node in (*stretch.theirs, *stretch.ours) if node.kind == "unknown"]
        since = since or next(iter(unknown), "")
        if stretch.paired:
            one, other = ours.get(stretch.ours[0].link.place), theirs.get(stretch.theirs[0].link.place)
            if one is None or other is None or stretch.ours[0].size != stretch.theirs[0].size:
                continue
            if np.abs(one - other).max() > WITHOUT_FORMULA * np.abs(one).max() / 10:
                name = since or stretch.theirs[0].name
                fix = "compare its settings and weights"
                return Cause(f"the values first differ at layer {name!r}", fix, "by_values")
            since = since if unknown else ""
    return UNEXPLAINED
