"""What the user is told about their data."""

from collections.abc import Iterable, Sequence


class DataWarning(UserWarning):
    """Something in the data was left out or read in a way that its owner should know of."""


class BadFilesError(ValueError):
    """Some files or sets cannot be used. ``files`` has every (name, cause)."""

    def __init__(self, files: Sequence[tuple[str, str]]) -> None:
        super().__init__(files)
        self.files = list(files)

    def __str__(self) -> str:
        lines = [f"{name}: {cause}" for name, cause in self.files]
        if len(lines) == 1:
            return f"cannot use {lines[0]} (--skip-bad, or skip_bad=True, goes on without it)"
        head = (
            f"cannot use {len(lines)} inputs (--skip-bad, or skip_bad=True, goes on without them)"
        )
        return "\n  ".join([f"{head}:", *lines])


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few of ``names``, for a message."""
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "none"
