"""The optional columns, for formats that hold arrays without gaps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.nests import Nest
from rollbeam.episodes.spaces import Space, Tensor, Text, leaf_spaces
from rollbeam.episodes.spec import STEP_COLUMNS
from rollbeam.io.exports.contract import Writer
from rollbeam.io.formats.arrow_types import is_number


class Extra(NamedTuple):
    column: str
    space: Space

    def values(self, batch: Episodes) -> Nest:
        return decode(batch.steps[self.column], self.space)


def choose_extras(
    writer: Writer, fits: Callable[[str, Space], bool] = lambda name, space: True
) -> dict[str, Extra]:
    """The columns to keep, by their names in the export. It warns of the others."""
    schema, kept, dropped = writer.contents.schema, {}, []
    for field in schema.fields:
        if field.name in STEP_COLUMNS:
            continue
        space = schema.spec.space(field.name) or plain_space(field.type)
        if field.name in writer.contents.gaps:
            dropped.append(f"{field.name} (unknown on some steps)")
        elif space is None or not fits(field.name, space):
            dropped.append(f"{field.name} ({space or field.type})")
        else:
            kept[field.name] = Extra(field.name, space)
    if "action_logp" in kept and "raw_actions" in schema.fields.names:
        logp = kept.pop("action_logp")
        if "raw_actions" in kept and "raw_action_logp" not in kept:
            kept["raw_action_logp"] = logp
            writer.warn(
                "action_logp describes raw_actions, the sample before it was brought in bounds, and not the "
                "exported actions. It is exported as raw_action_logp."
            )
        else:
            dropped.append("action_logp (it describes raw_actions)")
    if dropped:
        writer.warn(f"Dropped columns that {writer.name} cannot hold: {', '.join(dropped)}.")
    return kept


def plain_space(kind: pa.DataType) -> Space | None:
    """The space of a column of plain text or numbers."""
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Text()
    if is_number(kind):
        return Tensor(pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name, ())
    return None


def has_floats(space: Space) -> bool:
    return any(
        isinstance(leaf, Tensor) and np.dtype(leaf.dtype).kind == "f" for _, leaf in leaf_spaces(space)
    )
