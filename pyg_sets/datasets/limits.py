"""The largest inputs that are read. Anything past them is refused before it is allocated."""

MAX_ELEMENTS = 100_000_000
"""Points, vertices or faces in one file, and rows in one table."""

MAX_COLUMNS = 65_536
MAX_CATEGORIES = 4_096
"""Distinct values in one text column that is used as a feature."""

MAX_CLASSES = 1_000_000
MAX_FILE_BYTES = 4 * 2**30
"""One cloud or mesh file, unpacked."""

MAX_ARCHIVE_BYTES = 512 * 2**30
"""An archive's files together, unpacked."""

MAX_MAGNITUDE = 1e30
"""Any number in a file. Sums of their squares must fit a float64, and the numbers a float32."""


def check(count: int, limit: int, what: str) -> None:
    """Refuse a ``count`` of ``what`` that is negative or past ``limit``."""
    if count < 0:
        raise ValueError(f"claims {count:,} {what}")
    if count > limit:
        raise ValueError(f"has {count:,} {what}, past the limit of {limit:,}")
