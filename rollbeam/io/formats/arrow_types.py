"""Families of Arrow types that several formats treat alike."""

import pyarrow as pa


def is_number(kind: pa.DataType) -> bool:
    """Booleans count, as in numpy."""
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))
