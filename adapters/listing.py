"""What the writers share: a network as the names and statements of a model.py."""

import builtins
import inspect
import keyword
import re
from collections.abc import Callable, Collection
from itertools import count
from types import ModuleType

from dropbench.porting.portable import Portable, last_uses

from .code import Code

TAKEN = {*keyword.kwlist, "self", "x", "inputs", "model", "training", "len"}


def identifier(name: str, fallback: str, taken: Collection[str]) -> str:
    """A user's name as one that is safe in code, and is none of `taken`."""
    safe = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:80] or fallback
    safe = f"{fallback}_{safe}" if safe[0].isdigit() else safe
    return safe if safe not in taken else next(each for n in count(1) if (each := f"{safe}_{n}") not in taken)


class Listing:
    def __init__(self, network: Portable, codes: list[Code], reserved: Collection[str]) -> None:
        """`reserved` are the names that the file or the framework's base class needs for itself."""
        self.network, self.model, self.codes = network, network.model, codes
        self.names: dict[int, str] = {}  # of the input or the layer at each place
        taken = {*TAKEN, *reserved}
        wanted = {place: (each.name, "input") for place, each in self.model.named_inputs.items()}
        wanted |= {index: (layer.name, layer.kind) for index, layer in enumerate(self.model.layers)}
        for place, (name, fallback) in wanted.items():
            self.names[place] = identifier(name, fallback, taken)
            taken.add(self.names[place])
        self.variables = self._variables()

    @property
    def arguments(self) -> list[str]:
        """The variables in which the statements expect the inputs, in the graph's shapes."""
        return [self.variables[place] for place in self.model.named_inputs]

    @property
    def made(self) -> dict[int, str]:
        """The text that builds each layer object, by index. A layer that shares another's has none."""
        pairs = enumerate(zip(self.model.layers, self.codes, strict=True))
        return {index: code.make for index, (layer, code) in pairs if code.make and not layer.shares}

    @property
    def reused(self) -> set[int]:
        """The layers whose objects are called more than once."""
        owners = {self.model.owner(index) for index, layer in enumerate(self.model.layers) if layer.shares}
        return owners | {index for index, code in enumerate(self.codes) if code.call.count("{layer}") > 1}

    def statements(self, layer: Callable[[int], str]) -> list[str]:
        """An assignment for each layer. `layer` gives the text that stands for the object made for an index."""
        lines = []
        for index, (code, sources) in enumerate(zip(self.codes, self.model.sources, strict=True)):
            own = layer(self.model.owner(index)) if code.make else ""
            call = code.call.format(*(self.variables[source] for source in sources), layer=own)
            lines.append(f"{self.variables[index]} = {call}")
        return lines

    def returned(self, as_one_number: str = "{0}[:, 0]", brackets: str = "[]", keyed: bool = True) -> str:
        """The outputs, in the shapes and the form in which the original gives them. A dict needs `keyed`."""
        texts = {}
        for number, (head, slot) in enumerate(zip(self.model.heads, self.network.outputs, strict=True)):
            key = slot.name if self.network.gives == "dict" else number
            texts[key] = self.variables[head] if slot.shape else as_one_number.format(self.variables[head])
        if self.network.gives == "dict" and keyed:
            return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items()) + "}"
        listed = ", ".join(texts.values())
        if self.network.gives == "one":
            return listed
        return f"[{listed}]" if len(texts) == 1 else f"{brackets[:1]}{listed}{brackets[1:]}"

    def _variables(self) -> dict[int, str]:
        """A value that only the next layer uses is called x, and any other has its layer's name."""
        variables = {place: f"{name}_" if hasattr(builtins, name) else name for place, name in self.names.items()}
        several_inputs = len(self.model.named_inputs) > 1
        for place, last_use in last_uses(self.model).items():
            if last_use == place + 1 and not (place < 0 and several_inputs):
                variables[place] = "x"
        return variables


def helpers(module: ModuleType, text: str) -> str:
    """The source of those classes and functions of `module` that `text` uses, and of those that they use."""
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__}
    sources: dict[str, str] = {}
    while new := [name for name in own if name not in sources and re.search(rf"(?<![\w.]){name}\b", text)]:
        sources |= {name: inspect.getsource(own[name]) for name in new}
        text = "".join(sources.values())
    return "".join(f"\n\n{sources[name]}" for name in own if name in sources)
