"""The columns of RLlib's rows, decoded."""

import contextlib
import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.columns import is_known
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError
from rollbeam.io.formats.arrow_types import is_number
from rollbeam.io.formats.rllib import packed
from rollbeam.io.formats.rllib.columns import (
    decode_column,
    is_pickled,
    python_values,
    without_nulls,
)
from rollbeam.io.formats.rllib.steps import FLAGS, Columns, in_column, take


def decode_rows(batch: pa.RecordBatch) -> Columns:
    for name in ("eps_id", "obs", "actions"):
        if batch[name].null_count:
            raise DataError(f"{name} is empty", "Fill it in or remove the row.")
    columns = Columns()
    with in_column("obs"):
        _put_both_observations(batch, columns)
    for field, column in zip(batch.schema, batch.columns, strict=True):
        name = field.name
        if name in ("eps_id", "t", *FLAGS, *columns.values):
            continue
        if column.null_count == len(column) and not is_number(field.type):
            continue  # Its decoded type cannot be known.
        with in_column(name):
            if name == "infos":
                columns.put(name, _infos(field, column))
                continue
            values = decode_column(field, column.drop_null())
            if not isinstance(values, pa.Array):
                columns.put(name, values, is_known(column))
            elif name in ("obs", "new_obs", "actions"):
                columns.put(name, _plain(values), is_known(column))
            else:
                column.validate(full=True)
                columns.put(name, column)
    return columns


def _put_both_observations(batch: pa.RecordBatch, columns: Columns) -> None:
    """A pickled `new_obs` is usually the same cell as the next `obs`, and is then not decoded again."""
    if "new_obs" not in batch.schema.names:
        return
    field, obs, new_obs = batch.schema.field("obs"), batch["obs"], batch["new_obs"]
    alike = field.equals(batch.schema.field("new_obs").with_name("obs"), check_metadata=True)
    if not alike or isinstance(obs, pa.DictionaryArray | pa.ExtensionArray) or not is_pickled(field, obs):
        return
    follows = pc.equal(new_obs[:-1], obs[1:]).fill_null(False).to_numpy(zero_copy_only=False)
    known = is_known(new_obs)
    own = np.flatnonzero(known & ~np.append(follows, False))
    try:
        values = decode_column(field, pa.concat_arrays([obs, new_obs.take(own)]))
    except DataError:
        if len(batch) > 1:
            raise
        return  # Decoding them apart tells which column is at fault.
    rows = np.where(known, np.arange(1, len(obs) + 1), 0)
    rows[own] = len(obs) + np.arange(len(own))
    columns.put("obs", take(values, slice(len(obs))))
    columns.put("new_obs", take(values, rows))
    columns.missing["new_obs"] = ~known


def _plain(column: pa.Array) -> Nest:
    if pa.types.is_nested(column.type):
        raise DataError("values are missing or differ in shape", "Every step needs one of the same shape.")
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _infos(field: pa.Field, column: pa.Array) -> pa.Array:
    infos = python_values(field, column)
    if pa.types.is_struct(field.type):
        infos = list(map(without_nulls, infos))
    return pa.array(map(info_text, infos), pa.string())


def info_text(info: Any) -> str | None:
    """A step's info as our JSON. Text that is JSON already stays as it is."""
    if info is None:
        return None
    if packed.is_packed(info):
        info = packed.unpack(info)
    elif isinstance(info, str):
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(info, parse_constant=int)  # `int` refuses NaN, which strict JSON lacks.
            return info
        with contextlib.suppress(ValueError, RecursionError):
            info = json.loads(info)
    return "{}" if isinstance(info, dict) and not info else encode_info(info)
