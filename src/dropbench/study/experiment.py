"""What an experiment is: data, a split, a recipe and its variants. Users write one as a TOML file."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from dropbench.errors import UsageError
from dropbench.frozen import Frozen, explain
from dropbench.network import (
    Activation,
    ActivationKind,
    BatchNorm,
    Dense,
    Dropout,
    Input,
    Layer,
    Loss,
    Noise,
    Optimizer,
    Rate,
    Task,
)
from dropbench.privacy import located
from dropbench.study.data import Metric

DEFAULT_EXPERIMENTS = ("sonar", "circles", "mnist")
QUICK_DIVISOR = 20


class Data(Frozen):
    source: str  # a built-in data set's name, or "table" or "images" with a path
    path: str | None = None  # relative to the experiment's file
    task: Task | Literal["classification"] | None = None
    test: str | None = None  # a second table with the test rows
    target: str | tuple[str, ...] | None = None  # several columns must all be quantities
    group: str | None = None
    time: str | None = None  # the column that orders the rows; by default one of dates
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # columns that look like identifiers, and are not
    categorical: tuple[str, ...] = ()  # columns of numbers that are codes
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    backbone: str | None = None

    def relative_to(self, folder: Path) -> Self:
        paths = {name: str(located(folder, path)) for name in ("path", "test") if (path := getattr(self, name))}
        if self.backbone and (backbone := located(folder, self.backbone)).is_dir():
            paths["backbone"] = str(backbone)
        return self.replace(**paths)


class Split(Frozen):
    """Shuffled, stratified folds; or, without `folds`, the first rows for training and the next for the test."""

    folds: int | None = Field(default=None, ge=2, le=1000)
    train_rows: PositiveInt | None = None  # by default, the data set's own training part
    test_rows: PositiveInt | None = None  # by default, all the rest
    by_time: bool = False  # each fold is tested on a later period than it trains on
    validation: float = Field(default=0, ge=0, le=0.5)  # the share of the training rows that says when to stop

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.folds and (self.train_rows or self.test_rows):
            raise ValueError("set folds or train_rows and test_rows, not both")
        return self


class Network(Frozen):
    """Blocks of dense, batch norm, activation and dropout before an output layer; or any `layers`, listed in full."""

    hidden: tuple[PositiveInt, ...] = ()
    activation: ActivationKind = "relu"
    batch_norm: bool = False
    input_dropout: Rate = 0.0
    dropout: tuple[Rate, ...] = (0.0,)  # one rate for all hidden layers, or one for each
    layers: tuple[Layer, ...] | None = None
    inputs: tuple[Input, ...] = ()  # how a row of the data is cut up and shaped; by default it stays flat
    outputs: tuple[str, ...] = ()  # the layers whose values are the scores; by default the last
    init: Literal["glorot", "he", "fan_in", "uniform"] = "glorot"
    init_range: PositiveFloat = 0.07  # of "uniform"

    @model_validator(mode="before")
    @classmethod
    def _one_rate(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and not isinstance(fields.get("dropout", ()), list | tuple):
            return fields | {"dropout": [fields["dropout"]]}
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layers is not None:
            for name in ("hidden", "activation", "batch_norm", "input_dropout", "dropout"):
                if getattr(self, name) != Network.model_fields[name].default:
                    raise ValueError(f"{name} cannot be set beside layers; change the list of layers")
            if any(layer.kind == "unknown" for layer in self.layers):
                raise ValueError("a layer of kind 'unknown' cannot be built")
        elif self.inputs or self.outputs:
            raise ValueError("inputs and outputs go with a list of layers")
        elif len(self.dropout) not in (1, len(self.hidden)) or (any(self.dropout) and not self.hidden):
            raise ValueError(f"dropout needs one rate, or one for each of the {len(self.hidden)} hidden layers")
        return self

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, BatchNorm) for layer in self.build(outputs=1))

    @property
    def has_dropout(self) -> bool:
        return any(isinstance(layer, Noise) and layer.acts for layer in self.build(outputs=1))

    def build(self, outputs: int) -> tuple[Layer, ...]:
        if self.layers is not None:
            return self.layers
        layers: list[Layer] = [Dropout(rate=self.input_dropout)] if self.input_dropout else []
        for units, rate in zip(self.hidden, self.dropout * len(self.hidden), strict=False):
            layers += [Dense(units=units), BatchNorm()] if self.batch_norm else [Dense(units=units)]
            layers.append(Activation(kind=self.activation))
            layers += [Dropout(rate=rate)] if rate else []
        return (*layers, Dense(units=outputs))


class Training(Frozen):
    epochs: int = Field(default=100, ge=1, le=1_000_000)
    batch_size: PositiveInt = 32
    shuffle: bool = True


class Recipe(Frozen):
    """How one variant is built and trained."""

    network: Network
    optimizer: Optimizer = Field(default_factory=Optimizer)
    training: Training = Field(default_factory=Training)
    loss: Loss = Field(default_factory=Loss)


class Variant(Frozen):
    """Changes to the experiment's recipe."""

    network: dict[str, Any] = Field(default_factory=dict)
    optimizer: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)
    loss: dict[str, Any] = Field(default_factory=dict)
    control: str | None = None  # the variant that it is compared with; by default the first
    published: Rate | None = None  # a test accuracy that someone else reported
    published_sd: Rate | None = None


def _without_adamw(variant: Any) -> Any:
    match variant:
        case {"optimizer": {"kind": kind} as changes} if kind != "adamw":
            return variant | {"optimizer": {"weight_decay": 0.0} | changes}
    return variant


class Experiment(Recipe):
    format: Literal[1] = 1
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    data: Data
    split: Split = Field(default_factory=Split)
    variants: dict[str, Variant] = Field(default_factory=lambda: {"baseline": Variant()}, min_length=1)
    repeats: int = Field(default=1, ge=1, le=100_000)
    metric: Metric | None = None  # by default accuracy, balanced accuracy for uneven classes, or R²
    margin: float = Field(default=0.02, gt=0, lt=1)  # frameworks whose scores differ by less are equivalent

    @model_validator(mode="before")
    @classmethod
    def _variants_leave_adamw(cls, fields: Any) -> Any:
        """AdamW is stored as Adam with a decay, so a variant of another kind must say that it has none."""
        match fields:
            case {"optimizer": {"kind": "adamw", **settings}, "variants": dict(variants)}:
                if "weight_decay" not in settings:
                    return fields | {"variants": {name: _without_adamw(each) for name, each in variants.items()}}
        return fields

    @model_validator(mode="after")
    def _variants_are_valid(self) -> Self:
        for name, variant in self.variants.items():
            if variant.control not in (None, *(other for other in self.variants if other != name)):
                raise ValueError(f"variants.{name}.control must name another of {', '.join(self.variants)}")
            try:
                self.recipe(name)
            except ValidationError as error:
                raise ValueError(f"variants.{name}.{explain(error)}") from None
        return self

    def recipe(self, variant: str) -> Recipe:
        changes = self.variants[variant]
        parts = {part: getattr(self, part).model_dump() | getattr(changes, part) for part in Recipe.model_fields}
        return Recipe.model_validate(parts | {"optimizer": self.optimizer.changed(changes.optimizer)})

    def controls(self) -> dict[str, str]:
        """For each variant that has one, the variant that it is compared with."""
        first = next(iter(self.variants))
        pairs = {name: variant.control or first for name, variant in self.variants.items()}
        return {name: control for name, control in pairs.items() if name != control}

    def toml(self) -> str:
        fields = self.model_dump(exclude_unset=True, exclude_none=True)
        for layer, given in zip(self.network.layers or (), fields.get("network", {}).get("layers", ()), strict=False):
            given["kind"] = layer.kind
        return tomli_w.dumps({"format": self.format} | fields)

    def shortened(self) -> Self:
        """The `--quick` form: one repeat of a twentieth of the epochs, with any schedule squeezed to match."""
        variants = {}
        for name, variant in self.variants.items():
            recipe = self.recipe(name)
            epochs = max(1, recipe.training.epochs // QUICK_DIVISOR)
            optimizer = variant.optimizer
            if schedule := recipe.optimizer.schedule:
                squeezed = schedule.replace(epochs=schedule.epochs * epochs / recipe.training.epochs)
                optimizer = optimizer | {"schedule": squeezed.model_dump()}
            variants[name] = variant.replace(training=variant.training | {"epochs": epochs}, optimizer=optimizer)
        return self.replace(variants=variants, repeats=1)


def builtin_experiments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("dropbench.experiments"))).glob("*.toml"))}


def load_experiment(source: str | Path | Experiment) -> Experiment:
    """An experiment from its built-in name or its TOML file."""
    if isinstance(source, Experiment):
        return source
    builtin = builtin_experiments()
    path = builtin.get(str(source).lower(), Path(source))
    if not path.is_file():
        raise UsageError(f"no experiment {str(source)!r}; choose from {', '.join(builtin)}, or give a TOML file")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        hint = "" if path.suffix.lower() == ".toml" else "; for a table of data, use `dropbench sweep`"
        raise UsageError(f"{source} cannot be read as TOML in UTF-8: {error}{hint}") from None
    experiment = Experiment.parse({"name": path.stem} | fields, str(source))
    return experiment.replace(data=experiment.data.relative_to(path.parent))
