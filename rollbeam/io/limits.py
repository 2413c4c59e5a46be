"""Limits on what a format reader accepts. Each is far above real data, so passing one suggests damage."""

from rollbeam.errors import DataError

# RLlib's JSON files hold a whole training batch in one cell: 4,000 Atari frame stacks are 113 MB.
MAX_CELL_BYTES = 512 << 20
MAX_DECOMPRESSED_BYTES = 1 << 30
# One column of the rows that are decoded together. Readers aim at a few MB.
MAX_BATCH_BYTES = 1 << 30
# Parts of a cell that are parsed one by one, each at the cost of a Python object. An array is about 40.
MAX_CELL_ITEMS = 1_000_000
# Observations nest three or four deep, and Python's recursion stops at 1,000.
MAX_NESTING = 64
MAX_AXES = 32


def check_size(size: int, limit: int, what: str, remedy: str = "Check the file for damage.") -> None:
    if size > limit:
        raise DataError(f"{what} is {size:,} bytes, over the limit of {limit:,}", remedy)


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise DataError(
            f"a value is nested deeper than the limit of {MAX_NESTING} levels, or contains itself",
            "Record a flatter value.",
        )
