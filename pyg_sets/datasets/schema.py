"""What a model was trained on: its inputs, its outputs, and how raw data becomes them."""

import types
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from pyg_sets.datasets import limits

FORMAT = 1
NORMAL_NAMES = ("nx", "ny", "nz")

Kind = Literal["clouds", "bags"]
Task = Literal["classification", "regression", "element"]
Normalization = Literal["set", "shared", "none"]


@dataclass(frozen=True)
class Feature:
    """One channel of ``x``: ``(column - mean) / std``, or 1 where ``column`` equals ``category``.

    It is 0 where the cell is empty, and everywhere if ``std`` is 0.
    """

    column: str
    category: str | None = None
    mean: float = 0.0
    std: float = 1.0

    @property
    def name(self) -> str:
        return self.column if self.category is None else f"{self.column}={self.category}"


@dataclass(frozen=True)
class Target:
    """One regression output. Models learn ``(value - mean) / std``."""

    name: str
    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class Cut:
    """Sets of ``stratum`` with a draw below ``test`` are for testing, then up to ``val``."""

    stratum: str
    test: float
    val: float


@dataclass(frozen=True)
class SplitRule:
    """How sets were held out where the data did not say.

    A set's draw is a hash of ``seed`` and its name, so it stays on its side when other sets come
    and go. ``witnesses`` are hashes of a few sets, by which the same data is recognised later.
    ``trained`` and ``sketches`` tell the sets that a model was trained on, exactly and when they
    have been rounded; training fills them in.
    """

    seed: int = 0
    test_fraction: float = 0.2
    val_fraction: float = 0.0
    cuts: tuple[Cut, ...] = ()
    witnesses: tuple[str, ...] = ()
    trained: str = field(default="", repr=False, compare=False)
    sketches: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Schema:
    """Everything needed to prepare raw data for a model, and to name what the model returns.

    >>> schema = Schema("clouds", "classification", class_names=("cup", "vase"), pos_channels=3)
    >>> schema.feature_names, schema.in_channels, schema.out_channels
    (('x', 'y', 'z'), 3, 2)
    >>> Schema.from_dict(schema.to_dict()) == schema
    True

    Attributes:
        kind: ``"clouds"`` have ``pos``; ``"bags"`` have only ``x``.
        kind_given: Whether the user chose ``kind``, rather than the files' columns.
        task: One class per set, numbers per set, or one class per element.
        class_names: The name of each logit. Empty for regression.
        targets: The name and scaling of each regression output.
        pos_channels: The width of ``pos``; 0 for bags.
        normals: Whether ``normal`` is an input.
        features: The source and scaling of each channel of ``x``.
        condition_names: The name of each channel of the one-hot ``condition``.
        condition_classes: For each condition, the class ids that can occur under it.
        num_points: Points sampled from each mesh.
        max_points: Larger clouds are cut to a fixed subset of this size.
        normalize: ``"set"`` puts each cloud into the unit ball. ``"shared"`` centres each and
            divides all by ``pos_scale``, which keeps their relative sizes. ``"none"`` does neither.
        up_axis: The upright axis of ``pos``, for pictures and rotations.
        set_column: The table column that says which set a row belongs to.
        label_columns: The columns that held the labels or targets.
        pos_columns: The table columns that form ``pos``.
        split_column: The table column that says train, val or test.
        optional_columns: Inputs that some training sets lacked, so that others may too, and get
            zeros. ``nx`` stands for the normals.
        ignored_columns: Columns of the training data that were not used.
        header_names: For a table without a header, the name given to each column.
        decimal: The training data's decimal mark, for later text that leaves it open.
        split: How sets were held out.
    """

    kind: Kind
    task: Task
    class_names: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()
    pos_channels: int = 0
    normals: bool = False
    features: tuple[Feature, ...] = ()
    condition_names: tuple[str, ...] = ()
    condition_classes: tuple[tuple[int, ...], ...] = ()
    kind_given: bool = False
    num_points: int = 1024
    max_points: int | None = None
    normalize: Normalization = "set"
    pos_scale: float = 1.0
    up_axis: int = 2
    set_column: str | None = None
    label_columns: tuple[str, ...] = ()
    pos_columns: tuple[str, ...] = ()
    split_column: str | None = None
    optional_columns: tuple[str, ...] = ()
    ignored_columns: tuple[str, ...] = ()
    header_names: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    split: SplitRule = field(default_factory=SplitRule)

    def __post_init__(self) -> None:
        sizes = [self.num_points, 1 if self.max_points is None else self.max_points]
        rules = {
            "clouds, and only clouds, have pos_channels": (
                (self.kind == "clouds") == (self.pos_channels != 0)
                and 0 <= self.pos_channels <= limits.MAX_COLUMNS
            ),
            "regression has targets, and other tasks have class_names": not (
                self.class_names if self.task == "regression" else self.targets
            ),
            "class_names are distinct": len(set(self.class_names)) == len(self.class_names),
            f"num_points and max_points lie between 1 and {limits.MAX_ELEMENTS:,}": all(
                1 <= size <= limits.MAX_ELEMENTS for size in sizes
            ),
            "pos_scale is positive": self.pos_scale > 0,
            "condition_classes has class ids for each condition": (
                len(self.condition_classes) in (0, len(self.condition_names))
                and all(0 <= i < len(self.class_names) for c in self.condition_classes for i in c)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"invalid schema: expected that {rule}")

    @property
    def target_names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """One name per model input, in the model's order of ``pos``, ``normal`` and ``x``."""
        axes = [*"xyz", *(f"pos{i + 1}" for i in range(3, self.pos_channels))]
        return (
            *(self.pos_columns or axes[: self.pos_channels]),
            *(NORMAL_NAMES if self.normals else ()),
            *(feature.name for feature in self.features),
        )

    @property
    def in_channels(self) -> int:
        return self.pos_channels + 3 * self.normals + len(self.features)

    @property
    def out_channels(self) -> int:
        return len(self.targets or self.class_names)

    @property
    def condition_channels(self) -> int:
        return len(self.condition_names)

    def unscale_targets(self, y: Tensor) -> Tensor:
        """Regression outputs, or a batch's ``y``, in the data's own units: float64, on the CPU."""
        scaling = torch.tensor([(t.mean, t.std) for t in self.targets], dtype=torch.float64)
        return y.cpu().double() * scaling[:, 1] + scaling[:, 0]

    def new_inputs(self, old: "Schema") -> list[int]:
        """The places, among this schema's inputs, of those that it gained by growing ``old``."""
        normals = range(self.pos_channels, self.pos_channels + 3 * (self.normals > old.normals))
        added = len(self.features) - len(old.features)
        return [*normals, *range(self.in_channels - added, self.in_channels)]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {"format": FORMAT, **_plain(asdict(self))}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Schema":
        """Undo :meth:`to_dict`. Raises ``ValueError`` on anything that it could not have made."""
        found = values.get("format") if isinstance(values, Mapping) else None
        if found != FORMAT:
            raise ValueError(
                f"expected a schema of format {FORMAT}, got {found!r}: the file is damaged or from "
                "a newer pyg_sets"
            )
        return _typed({k: v for k, v in values.items() if k != "format"}, Schema, "schema")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _typed(value: Any, kind: Any, where: str) -> Any:
    """``value`` from JSON as the annotated type ``kind``."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(value, arguments[0], where)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_typed(item, arguments[0], where) for item in value)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, Mapping):
        known = {entry.name: entry.type for entry in fields(kind)}
        if unknown := sorted(map(str, value.keys() - known.keys())):
            raise ValueError(f"{where} has unknown entries {unknown}")
        try:
            return kind(**{k: _typed(v, known[k], f"{where}.{k}") for k, v in value.items()})
        except TypeError as error:
            raise ValueError(f"{where} is incomplete: {error}") from None
    if kind is float and type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    if (origin is Literal and value in arguments) or (kind is not float and type(value) is kind):
        return value
    expected = f"one of {arguments}" if origin is Literal else kind.__name__
    raise ValueError(f"{where} must be {expected}, got {repr(value)[:60]}")
