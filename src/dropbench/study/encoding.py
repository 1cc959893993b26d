"""How a user's data became features. It is stored with a kept model, so that new rows are read in the same way."""

from typing import Literal

from dropbench.frozen import Frozen

Mark = Literal[".", ","]
Label = bool | int | float | str


class Numbers(Frozen):
    """A column that is one feature."""

    kind: Literal["numbers"] = "numbers"
    name: str
    decimal: Mark | None = None
    unit: str = ""  # what follows each number, as in '79 kg'
    offset: float = 0.0  # subtracted first, where float32 would lose the differences
    usual: tuple[float, float] | None = None  # a value far outside this range is moved to its edge


class Categories(Frozen):
    """A column that is a feature for each of its values, or one feature if it has two."""

    kind: Literal["categories"] = "categories"
    name: str
    keys: tuple[str, ...]  # in the features' order; a gap is ''
    cased: bool = False  # whether 'a' and 'A' are two values
    gaps: tuple[str, ...] = ()  # spellings of a gap

    @property
    def width(self) -> int:
        return 1 if len(self.keys) == 2 else len(self.keys)


class Encoding(Frozen):
    labels: tuple[Label, ...] = ()  # the classes, as the user has them
    features: tuple[Numbers | Categories, ...] = ()
    header: tuple[str, ...] = ()  # all of the table's columns, in order
    named: bool = True  # whether the file named them
    target: str = ""
    backbone: str | None = None  # of images
    backbone_digest: str = ""
