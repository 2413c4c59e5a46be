"""A source's own names, as columns and in messages."""

from collections.abc import Sequence

from rollbeam.episodes.spec import RESERVED_COLUMNS


def free_name(name: str, taken: set[str]) -> str:
    """A name for an extra column that clashes with none in any letter case. It is added to `taken`."""
    while not name or name.lower() in taken or name.lower() in (*RESERVED_COLUMNS, "infos"):
        name = f"source_{name}"
    taken.add(name.lower())
    return name


def some(names: Sequence[object], shown: int = 3) -> str:
    more = len(names) - shown
    return ", ".join(map(str, names[:shown])) + (f" and {more:,} more" if more > 0 else "")
