"""Matching and ordering the names of columns, classes and categories."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def split_name(name: str) -> str | None:
    """The split that a folder or cell names, if any."""
    name = name.lower()
    return name if name in SPLITS else _SPLIT_NAMES.get(name)


def fold(name: str) -> str:
    """``name`` without what people do not mean as a difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _fold_value(name: str) -> str:
    """As :func:`fold`, but single letters and genotypes keep their case, which is their meaning."""
    return name if re.fullmatch(r".|((.)\2)+", fold(name)) else fold(name)


def match(
    names: Iterable[str], known: Sequence[str], key: Callable[[str], str] = fold
) -> list[int]:
    """Where each name stands in ``known``, or -1.

    Letter case and spacing are ignored, unless they are all that tells two known names apart.

    >>> match(["b", "A ", "c"], ["a", "b"])
    [1, 0, -1]
    """
    exact = {name: i for i, name in enumerate(known)}
    loose: dict[str, int] = {}
    for i, folded in enumerate(map(key, known)):
        loose[folded] = -1 if folded in loose else i
    return [exact[name] if name in exact else loose.get(key(name), -1) for name in names]


def match_values(names: Iterable[str], known: Sequence[str]) -> list[int]:
    """:func:`match` for classes and categories.

    >>> match_values(["YES", "Aa"], ["aa", "yes"])
    [1, -1]
    """
    return match(names, known, _fold_value)


def spellings(names: Iterable[str]) -> dict[str, str]:
    """For each class or category, the one spelling that stands for all its others.

    >>> spellings(["YES", "Yes", "Aa", "aa"])
    {'aa': 'aa', 'Aa': 'Aa', 'Yes': 'Yes', 'YES': 'Yes'}
    """
    first: dict[str, str] = {}
    plainest = sorted(set(names), key=lambda name: (sum(map(str.isupper, name)), name))
    return {name: first.setdefault(_fold_value(name), name) for name in plainest}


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
