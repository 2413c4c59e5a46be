"""ISO 8601 text and Arrow timestamps as instants in UTC."""

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import TIMESTAMP
from rollbeam.episodes.nests import Array
from rollbeam.io.formats.tables.numbers import mask_of, matching, only, try_cast

_DATE = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_ISO = rf"^({_DATE})[T ]((?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{{1,6}})?)?)\d{{0,3}} ?"
_ZONE = r"(Z|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)"


def microseconds(column: pa.Array) -> tuple[Array, Array]:
    """Each cell's time since 1970, or 0, and whether it is a time."""
    times = as_times(column)
    return times.cast(pa.int64()).fill_null(0).to_numpy(), mask_of(times.is_valid())


def as_times(column: pa.Array) -> pa.Array:
    """Cells as times, null where one is not. A time without a zone is taken as UTC."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp("us"), safe=False).cast(TIMESTAMP)
    if column.type != pa.string():
        return pa.nulls(len(column), TIMESTAMP)
    for kind in (TIMESTAMP, pa.timestamp("us")):
        if (times := try_cast(column, kind)) is not None:
            return times.cast(TIMESTAMP)
    text = pc.replace_substring_regex(pc.utf8_trim_whitespace(column), f"^({_DATE})$", r"\1 00:00")
    text = pc.replace_substring_regex(text, _ISO + "(?:UTC)?$", r"\1T\2Z")
    text = pc.replace_substring_regex(only(text, matching(text, f"{_ISO}{_ZONE}$")), _ISO + _ZONE, r"\1T\2\3")
    days = pc.utf8_slice_codeunits(text, 0, 10)
    # The 30th of February comes back as a day in March.
    again = pc.strptime(days, "%Y-%m-%d", "s", error_is_null=True).cast(pa.date32()).cast(pa.string())
    real = mask_of(pc.equal(days, again))
    return only(text, real).cast(TIMESTAMP)
