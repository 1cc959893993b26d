"""What `port` and `compare` tell the user besides their checks."""

from collections.abc import Iterator

import numpy as np

from dropbench.network import Array
from dropbench.porting.pairing import Pairing, Side
from dropbench.porting.portable import Remark
from dropbench.porting.sources import KEPT
from dropbench.reporting.phrases import first_few

MOST_LAYERS_NAMED = 8  # for each kind of obstacle


def by_kind(remarks: tuple[Remark, ...]) -> Iterator[str]:
    """A line for each kind of remark, with the layers that it is about."""
    for what in dict.fromkeys(remark.what for remark in remarks):
        names = [repr(remark.layer) for remark in remarks if remark.what == what and remark.layer]
        layers = f"layer{'s' if names[1:] else ''} {first_few(names, MOST_LAYERS_NAMED)}: " if names else ""
        yield f"- {layers}{what}"


def model_notes(side: Side, is_port: bool) -> Iterator[str]:
    network = side.network
    yield from (f"{side.label}: {note}." for note in network.notes)
    if not side.trains and side.framework != KEPT:
        yield f"{side.label} has no training mode, so it was checked at inference alone."
    if is_port and network.stuck_off:
        names = ", ".join(map(repr, network.stuck_off))
        yield f"The dropout at {names} is off in {side.label}'s training too, so the port has it at a rate of 0."
    if network.extras:
        fate = "is held only against its own framework"
        if is_port:
            fate = "is not carried over; add it to your training script"
        yield f"In {side.label}, what follows acts in training alone, and {fate}:"
        yield from by_kind(network.extras)


def layout_notes(pairing: Pairing) -> Iterator[str]:
    a, b = pairing.a, pairing.b
    if pairing.columns is not None:
        ours, theirs = (" and ".join(str(slot.shape) for slot in side.network.inputs) for side in (a, b))
        given = f"{a.label} was given rows of shape {ours}, and {b.label} the same rows"
        unstated = [slot for side in (a, b) if not side.network.states_shapes for slot in side.network.inputs]
        if pairing.inputs_moved:
            order = f"channels {pairing.inputs_moved}"
            yield f"{given} with their {order}, of shape {theirs}, and the verdict holds for that layout alone"
        elif ours != theirs:
            yield f"{given} reshaped to {theirs}, with no axes moved"
        elif any(len(slot.shape) > 1 for slot in unstated):
            yield f"Both were given rows of shape {ours}, and the verdict holds for that layout alone"
    if pairing.outputs_moved:
        yield f"{b.label} gives its outputs with their channels {pairing.outputs_moved}"


def row_notes(pairing: Pairing, ours: Array, theirs: Array, own: int) -> list[str]:
    notes = [f"Outputs were compared on {len(ours) - own} generated rows."]
    if own:
        notes.append(f"Outputs were also compared on your {own:,} rows.")
        outputs = pairing.a.network.outputs
        if len(outputs) == 1 and len(outputs[0].shape) == 1 and ours.shape[1] > 1:
            same = np.count_nonzero(ours[-own:].argmax(1) == theirs[-own:].argmax(1))
            notes[-1] += f" The predicted class is the same on {same:,}."
    return notes
