"""Blocks that a network repeats, written once as functions, as its author would have.

This works on the statements' text, which holds only safe names and validated numbers.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from dropbench.network import Activation, Model
from dropbench.porting.portable import last_uses

from ..listing import Listing, identifier

# A number that is a whole argument, with its keyword or else the layer whose first argument it is.
ARGUMENT = re.compile(r"(?:(\w+)=|(\w+)\(|, )(\d[\d.e-]*)(?=[,)])")
FIRST_ARGUMENTS = {"Conv": "filters", "SeparableConv": "filters", "Dense": "units", "Dropout": "rate"}
Lines = list[str]


class Block(NamedTuple):
    layers: range
    prefix: str  # of its layers' names
    body: str  # which takes `inputs`, and names its layers after `name`

    @property
    def numbers(self) -> list[str]:
        return [found[3] for found in ARGUMENT.finditer(self.body)]

    def with_numbers(self, others: list[str]) -> str:
        each = iter(others)
        return ARGUMENT.sub(lambda found: found[0].removesuffix(found[3]) + next(each), self.body)


def factored(listing: Listing, statements: list[Lines]) -> tuple[list[str], list[Lines]]:
    """The functions, and each layer's statements with a call in the place of each block."""
    alike: dict[str, list[Block]] = {}
    for layers in _branching(listing.model):
        if block := _block(listing, layers, statements):
            alike.setdefault(block.with_numbers(["0"] * len(block.numbers)), []).append(block)
    if all(len(blocks) == 1 for blocks in alike.values()):
        return [], statements
    functions, statements, taken = [], list(statements), {*listing.variables.values()}
    for blocks in alike.values():
        taken.add(name := identifier(_kind(listing.model, blocks[0].layers), "block", taken))
        body, parameters = _generalized(blocks)
        lines = "".join(f"\n    {line}" for line in body.splitlines())
        functions.append(f"def {name}({', '.join(['inputs', *parameters, 'name'])}):{lines}")
        for number, (layers, prefix, _) in enumerate(blocks):
            given, made = listing.variables[layers.start - 1], listing.variables[layers[-1]]
            options = "".join(f"{key}={values[number]}, " for key, values in parameters.items())
            statements[layers.start : layers.stop] = [[]] * len(layers)
            statements[layers.start] = [f"{made} = {name}({given}, {options}name={prefix!r})"]
    # What a block is given is now used once.
    entries = {listing.variables[each.layers.start - 1] for own in alike.values() for each in own if each.layers.start}
    return functions, [[_renamed(line, dict.fromkeys(entries, "x")) for line in lines] for lines in statements]


def _branching(model: Model) -> Iterator[range]:
    """Each stretch that takes one value, branches and joins again, with the activation that follows it."""
    last_use = last_uses(model)
    start, needed_until = 0, max(last_use.get(place, 0) for place in model.named_inputs)
    for index in range(len(model.layers)):
        if needed_until <= index:
            takes_one = all(source >= start - 1 for sources in model.sources[start : index + 1] for source in sources)
            ends_bare = last_use.get(index) != index + 1 or not isinstance([*model.layers, None][index + 1], Activation)
            if index > start and takes_one:
                yield range(start, index + 1 if ends_bare else index + 2)
            start = index + 1
        needed_until = max(needed_until, last_use.get(index, 0))


def _block(listing: Listing, layers: range, statements: list[Lines]) -> Block | None:
    model, names = listing.model, listing.names
    prefix = _prefix([names[index] for index in layers])
    prefix = prefix or _prefix([names[index] for index in layers if model.weight_shapes(index)])
    if not prefix or not listing.reused.isdisjoint(map(model.owner, layers)):
        return None
    # A layer without the prefix has no weights, and its name was made up.
    own = {names[at].removeprefix(f"{prefix}_"): at for at in layers if names[at].startswith(f"{prefix}_")}
    others = {name.removeprefix(f"{prefix}_") for name in names.values() if name.startswith(f"{prefix}_")}
    for index in (index for index in layers if index not in own.values()):
        own[identifier(model.layers[index].kind, "layer", {*own, *others})] = index
    variables = {listing.variables[layers.start - 1]: "inputs"}
    for index in (index for index in layers if listing.variables[index] != "x"):
        variables[listing.variables[index]] = identifier("branch", "", variables.values())
    lines = [_renamed(line, variables) for index in layers for line in statements[index]]
    body = "\n".join([*lines[:-1], f"return {lines[-1].partition(' = ')[2]}"])
    for suffix, index in own.items():
        body = body.replace(f"name={names[index]!r}", f'name=f"{{name}}_{suffix}"')
    return Block(layers, prefix, body)


def _prefix(names: list[str]) -> str:
    words = zip(*(name.split("_")[:-1] for name in names), strict=False)
    return "_".join(same[0] for same in takewhile(lambda each: len(set(each)) == 1, words))


def _renamed(line: str, variables: dict[str, str]) -> str:
    """Attributes, keywords and strings stay as they are."""
    return re.sub(r"(?<![\w.'])\w+(?![\w=(.])", lambda found: variables.get(found[0], found[0]), line)


def _generalized(blocks: list[Block]) -> tuple[str, dict[str, tuple[str, ...]]]:
    """One body for them all, and for each of its parameters the value in each block."""
    first, names = blocks[0], dict[tuple[str, ...], str]()
    columns = list(zip(*(block.numbers for block in blocks), strict=True))
    for found, values in zip(ARGUMENT.finditer(first.body), columns, strict=True):
        if len(set(values)) > 1 and values not in names:
            word = found[1] or FIRST_ARGUMENTS.get(re.sub(r"\dD$", "", found[2] or ""), "size")
            word = "next_filters" if word == "filters" and word in names.values() else word
            names[values] = identifier(word, "size", names.values())
    body = first.with_numbers([names.get(values, values[0]) for values in columns])
    return body, {name: values for values, name in names.items()}


def _kind(model: Model, layers: range) -> str:
    sums = [model.sources[index] for index in layers if model.layers[index].kind == "add"]
    if not sums:
        return "branching_block"
    if layers.start - 1 in sums[-1]:
        return "residual_block"
    shrinks = model.row_shapes[layers[-1]][0] < model.row_shapes[layers.start - 1][0]
    return "downsampling_block" if shrinks else "projection_block"
