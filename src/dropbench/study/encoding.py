"""How a user's data became features. It is stored with a kept model, so that new rows are read in the same way."""

from typing import Literal

from dropbench.frozen import Frozen

Label = bool | int | float | str


class Numbers(Frozen):
    """A column that is one feature."""

    kind: Literal["numbers"] = "numbers"
    name: str
    unit: str = ""  # what follows each number, as in '79 kg'
    usual: tuple[float, float]  # a value that lies more than `reach` outside this range is moved to its edge
    reach: float
    offset: float = 0.0  # subtracted where float32 would lose the differences

    @property
    def width(self) -> int:
        return 1


class Categories(Frozen):
    """A column that is a feature for each of its values, or one feature if it has two."""

    kind: Literal["categories"] = "categories"
    name: str
    keys: tuple[str, ...]  # in the features' order; a gap is ''
    cased: bool = False  # whether 'a' and 'A' are two values

    @property
    def width(self) -> int:
        return 1 if len(self.keys) == 2 else len(self.keys)


Feature = Numbers | Categories


class Encoding(Frozen):
    labels: tuple[Label, ...] = ()  # the classes, as the user has them
    # Of a table:
    features: tuple[Feature, ...] = ()
    header: tuple[str, ...] = ()  # all of its columns, in order
    named: bool = True  # whether the file named them
    targets: tuple[str, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    # Of images:
    backbone: str | None = None
    backbone_digest: str = ""
