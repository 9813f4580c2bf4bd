"""Matching and ordering the names of columns, classes and categories."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def split_name(name: str) -> str | None:
    """The split that a folder or cell names, if any."""
    name = name.lower()
    return name if name in SPLITS else _SPLIT_NAMES.get(name)


def match(names: Iterable[str], known: Sequence[str]) -> list[int]:
    """Where each name stands in ``known``, or -1.

    Letter case and spacing are ignored, unless they are all that tells two known names apart.

    >>> match(["b", "A ", "c"], ["a", "b"])
    [1, 0, -1]
    """
    exact = {name: i for i, name in enumerate(known)}
    loose: dict[str, int] = {}
    for i, name in enumerate(known):
        loose[fold(name)] = -1 if fold(name) in loose else i
    return [exact[name] if name in exact else loose.get(fold(name), -1) for name in names]


def fold(name: str) -> str:
    """``name`` without what people do not mean as a difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def ordered(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted: whole numbers by value, before text.

    >>> ordered(["10", "b", "9", "A", "b"])
    ['9', '10', 'A', 'b']
    """

    def key(name: str) -> tuple[bool, int, str, str]:
        number = re.fullmatch(r"-?[0-9]{1,18}", name)
        return not number, int(name) if number else 0, name.casefold(), name

    return sorted(set(names), key=key)


def number_name(value: float) -> str:
    """A numeric label as a class name: 1.0 and 1 are the same class."""
    return str(int(value)) if value == int(value) else repr(float(value))
