"""What a call of ``extend`` asks for, checked, and the start of new outputs that follows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

KINDS = ("softmax", "sigmoid", "regression")

Units = int | Sequence[Any]
Hidden = Units | Mapping[str, Units]


@dataclass(frozen=True)
class Request:
    """The arguments of :func:`extend` that every way of growing shares."""

    inputs: int
    outputs: int
    at: int | Sequence[int] | None
    kind: str | None
    mass: float
    exact: bool

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        if self.kind is not None:
            check_kind(self.kind)
        if not (isinstance(self.mass, Real) and 0 < self.mass < 1):
            raise ValueError(
                f"mass must lie above 0 and below 1, got {self.mass!r}; for none at all, pass "
                "exact=True"
            )
        if self.at is not None and not self.inputs:
            raise ValueError("at places new inputs, but inputs is 0")

    def places(self, width: int, first: int = 0) -> list[int]:
        """Where the new inputs go, when there are ``width`` old ones and ``first`` cannot move."""
        at: Any = width if self.at is None else self.at
        if hasattr(at, "__len__"):
            places = [check_count("at", place) for place in at]
        else:
            places = [check_count("at", at) + i for i in range(self.inputs)]
        if len(places) != self.inputs or places != sorted(set(places)):
            raise ValueError(f"at needs {self.inputs} rising places, one per new input, got {at}")
        if places and not (first <= places[0] and places[-1] < width + self.inputs):
            reason = f" (the first {first} inputs are positions)" if first else ""
            raise ValueError(
                f"new inputs can take places {first} to {width + self.inputs - 1}{reason}, "
                f"got {places}"
            )
        return places

    def offset(self, kind: str, classes: int) -> float:
        r"""What to add to each new output, when ``classes`` old ones are switched on.

        Under a softmax it is :math:`-\delta`, beside the mean :math:`\bar z` of the old logits.
        As :math:`\sum_i e^{z_i} \ge m e^{\bar z}`, the :math:`q` new classes hold at most
        :math:`q e^{-\delta} / m`. Sigmoids share the mass equally.
        """
        if kind == "regression":
            if self.exact:
                raise ValueError("exact masks classes, but the outputs are for regression")
            return 0.0
        share = self.mass / self.outputs
        return math.log(share * classes if kind == "softmax" else share / (1 - share))


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")


def check_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"{name} must be a whole number, got {count!r}")
    if count < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")
    return int(count)


def per_layer(units: Units, layers: int, owner: str) -> list[Any]:
    """One entry of ``hidden`` for each of the hidden layers of ``owner``."""
    if not isinstance(units, Sequence):
        if check_count("hidden", units) and not layers:
            raise ValueError(f"{owner} has no hidden layer to widen")
        return [units] * layers
    if len(units) != layers:
        raise ValueError(f"hidden needs {layers} entries for {owner}, got {list(units)}")
    return list(units)
