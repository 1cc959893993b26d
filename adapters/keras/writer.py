"""A port to Keras: a `Sequential` or a functional model, and a weights file."""

import re
from collections.abc import Iterator
from textwrap import indent
from types import ModuleType

from dropbench.network import BatchNorm, index_and_role
from dropbench.network.operations.dense import Embedding
from dropbench.porting.portable import Portable

from ..code import APPLIED, called, unless
from ..listing import Listing, helpers
from ..readers import learned
from . import layers
from .blocks import factored
from .operations import ATTRIBUTES, TABLE, variable_of

CHANNELS_LAST = True
WIDTH = 120
RESERVED = ("keras", "layers", "ops", "build", "load", "Path", "WEIGHTS")
TEMPLATE = '''"""A trained network for Keras. `load()` gives it ready for inference; `fit` trains it further."""

from pathlib import Path
{typing}
import keras
from keras import {modules}

WEIGHTS = Path(__file__).with_name("model.weights.h5")
{helpers}

{code}


def load():
    model = build()
    model.load_weights(WEIGHTS)
    return model
'''


def source(network: Portable) -> str:
    listing = Listing(network, TABLE.codes(network.model), RESERVED)
    functions, lines, model = ([], [], _sequential(listing)) if _is_sequence(listing) else _functional(listing)
    frozen = list(_frozen_weights(listing))
    lines += [f"model = {model}", *frozen, "return model"] if frozen else [f"return {model}"]
    code = "\n\n\n".join([*functions, "def build():\n" + indent("\n".join(lines), "    ")])
    own = helpers(layers, code)
    return TEMPLATE.format(
        typing="from typing import Any\n" if own else "",
        modules="layers, ops" if re.search(r"\bops\.", code) else "layers",
        helpers=own,
        code="\n".join(map(_tidied, code.splitlines())),
    )


def _tidied(line: str) -> str:
    """As a formatter would leave it. Only the keys of a dict are users' own text, which may hold quotes."""
    if "keras.Model(" in line and re.search(r'["\\]', line):
        return line
    line = line.replace("'", '"')
    if len(line) > WIDTH and (found := re.fullmatch(r"( +)([^(]*\()(.*name=[^)]*)(\).*)", line)):
        margin, start, arguments, end = found.groups()
        return f"{margin}{start}\n{margin}    {arguments}\n{margin}{end}"
    return line


def save(written: ModuleType, network: Portable) -> None:
    model, names = written.build(), Listing(network, TABLE.codes(network.model), RESERVED).names
    built = {layer.name: layer for layer in model.layers}
    for name, array in network.weights.items():
        index, role = index_and_role(name)
        variable = variable_of(built[names[index]], role)
        variable.assign(array.reshape(variable.shape))
    model.save_weights(written.WEIGHTS)


def _is_sequence(listing: Listing) -> bool:
    network = listing.network
    plain = all(code.make and code.call == APPLIED for code in listing.codes)
    own_weights = not any(layer.shares for layer in network.model.layers)
    slots = network.takes == network.gives == "one" and all(slot.shape for slot in (*network.inputs, *network.outputs))
    return network.model.is_chain and plain and own_weights and slots and not _needs_cast(listing, -1)


def _sequential(listing: Listing) -> str:
    made = (_input(listing, -1), *(_made(listing, index) for index in listing.made))
    return "keras.Sequential(\n    [\n" + "".join(f"        {each},\n" for each in made) + "    ]\n)"


def _functional(listing: Listing) -> tuple[list[str], list[str], str]:
    """The functions, the statements and the model that they make."""
    network, model, names = listing.network, listing.model, listing.names
    lines, inputs = [], {}
    for place, slot in zip(model.named_inputs, network.inputs, strict=True):
        inputs[slot.name] = own = f"{names[place]}_input" if network.inputs[1:] else "inputs"
        lines.append(f"{own} = {_input(listing, place)}")
        value = own if slot.shape else f"ops.expand_dims({own}, 1)"
        value = f'ops.cast({value}, "float32")' if _needs_cast(listing, place) else value
        if value == own:
            listing.variables[place] = own
        else:
            lines.append(f"{listing.variables[place]} = {value}")
    shared = listing.reused  # these need a variable
    lines += [f"{names[index]}_layer = {_made(listing, index)}" for index in sorted(shared)]
    statements = listing.statements(lambda index: f"{names[index]}_layer" if index in shared else _made(listing, index))
    functions, by_layer = factored(listing, list(map(_padding_apart, statements)))
    taken = {
        "one": "inputs",
        "list": f"[{', '.join(inputs.values())}]",
        "dict": "{" + ", ".join(f"{key!r}: {own}" for key, own in inputs.items()) + "}",
    }
    lines += [line for own in by_layer for line in own]
    return functions, lines, f"keras.Model({taken[network.takes]}, {listing.returned()})"


def _padding_apart(statement: str) -> list[str]:
    found = re.fullmatch(r"(\w+ = [^/]*\))\(((?:layers.ZeroPadding|ops.pad)[^/]*)\)", statement)
    return [f"x = {found[2]}", f"{found[1]}(x)"] if found else [statement]


def _input(listing: Listing, place: int) -> str:
    slot = listing.network.inputs[-1 - place]
    made = called("keras.Input", slot.shape, dtype=unless("float32", slot.dtype))
    return _with(made, f"name={listing.names[place]!r}")


def _with(made: str, option: str) -> str:
    return f"{made[:-1]}{'' if made.endswith('()') else ', '}{option})"


def _needs_cast(listing: Listing, place: int) -> bool:
    model = listing.model
    users = (layer for layer, sources in zip(model.layers, model.sources, strict=True) if place in sources)
    only_codes = all(isinstance(each, Embedding) for each in users)
    return listing.network.inputs[-1 - place].dtype != "float32" and not only_codes


def _frozen_roles(listing: Listing, index: int) -> tuple[list[str], bool]:
    """The layer's frozen weights, and whether `trainable=False` says just that."""
    layer = listing.model.layers[index]
    roles = learned(listing.model.weight_shapes(index))
    frozen = list(filter(layer.is_frozen, roles))
    holds_it = isinstance(layer, BatchNorm) and not layer.held
    return frozen, bool(frozen) and frozen == roles and not holds_it


def _made(listing: Listing, index: int) -> str:
    made = listing.made[index]
    if _frozen_roles(listing, index)[1] and not isinstance(listing.model.layers[index], BatchNorm):
        made = _with(made, "trainable=False")
    return _with(made, f"name={listing.names[index]!r}")


def _frozen_weights(listing: Listing) -> Iterator[str]:
    for index in listing.made:
        roles, as_a_whole = _frozen_roles(listing, index)
        for role in () if as_a_whole else roles:
            attribute = listing.codes[index].attributes.get(role) or ATTRIBUTES[role]
            yield f"model.get_layer({listing.names[index]!r}).{attribute}.trainable = False"
