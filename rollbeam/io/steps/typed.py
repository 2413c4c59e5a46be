"""A table's rows as typed steps, not yet in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import Kind
from rollbeam.episodes.columns import arrow_type, decode, encode
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.episodes.spaces import DictOf, Tensor, TupleOf, named_members
from rollbeam.errors import mapped, option
from rollbeam.io.steps.cells import read_cells, read_scalars, spread_out
from rollbeam.io.steps.inference import TableLayout
from rollbeam.io.steps.names import Roles
from rollbeam.io.steps.numbers import mask_of
from rollbeam.io.steps.rows import Faults, Keys, Origin, RawRows, Reject

# The first four order the rows. `lost` marks a rejected row, which is there only to keep its place.
# `first` and `bare` are as in `Keys`, and `reach` is the table's last row that went into the step.
KEY_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "step": pa.int64(),
        "table": pa.int64(),
        "row": pa.int64(),
        "line": pa.int64(),
        "ending": pa.uint8(),
        "lost": pa.bool_(),
        "first": pa.bool_(),
        "bare": pa.bool_(),
        "reach": pa.int64(),
    }
)


@dataclass(frozen=True)
class TypedSteps:
    """Steps whose cells have been read in their columns' types.

    `keys` has `KEY_SCHEMA`, and `values` the layout's.
    """

    keys: pa.RecordBatch
    values: pa.RecordBatch

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, key: str) -> Array:
        return np.asarray(self.keys.column(key).to_numpy(zero_copy_only=False))

    @property
    def nbytes(self) -> int:
        return int(self.keys.nbytes + self.values.nbytes)

    def take(self, rows: Array | pa.Array) -> "TypedSteps":
        return TypedSteps(self.keys.take(rows), self.values.take(rows))

    def with_key(self, name: str, values: Array) -> "TypedSteps":
        return TypedSteps(
            self.keys.set_column(KEY_SCHEMA.get_field_index(name), name, pa.array(values)), self.values
        )

    def with_value(self, name: str, column: pa.Array) -> "TypedSteps":
        index = self.values.schema.get_field_index(name)
        return TypedSteps(self.keys, self.values.set_column(index, name, column))

    @staticmethod
    def concat(parts: "list[TypedSteps]") -> "TypedSteps":
        return TypedSteps(
            *(pa.concat_batches(side) for side in ([p.keys for p in parts], [p.values for p in parts]))
        )


def coalesced(batches: Iterable[TypedSteps], nbytes: int) -> Iterator[TypedSteps]:
    """The same steps, with batches joined until they take `nbytes`, since each has a fixed cost later on."""
    held, size = list[TypedSteps](), 0
    for steps in batches:
        held, size = [*held, steps], size + steps.nbytes
        if size >= nbytes:
            yield TypedSteps.concat(held) if held[1:] else steps
            held, size = [], 0
    if held:
        yield TypedSteps.concat(held)


def share_of(keys: Keys, shares: int) -> Array:
    """Which of several readers takes each row. An episode's rows all go to one."""
    if keys.ids is None or shares == 1:
        return np.zeros(len(keys.placed), np.uint64)
    return np.asarray(hash_ids(keys.ids.fill_null("")) % np.uint64(shares))


def read_steps(
    rows: RawRows,
    keys: Keys,
    roles: Roles,
    layout: TableLayout,
    reject: Reject,
    table: int = 0,
    among: Array | None = None,
) -> TypedSteps:
    """The rows that `among` picks. `table` numbers their table among those that are read together."""
    keys.faults.report(reject, among)
    picked = np.flatnonzero(keys.placed if among is None else keys.placed & among)
    some = rows.take(picked)
    faults = Faults(some)
    faults.mask |= (lost := keys.faults.mask[picked])
    values = read_values(some, roles, layout, faults)
    if keys.bare.any():  # Only their observation counts.
        seen = roles.columns.get("obs", ()) if "new_obs" not in roles else ()
        faults.mask &= lost | ~keys.bare[picked] | faults.in_columns(seen)
    faults.report(reject, ~lost)
    keys.faults.remarks |= faults.remarks
    columns = [
        pa.nulls(len(picked), pa.string()) if keys.ids is None else keys.ids.take(picked),
        np.zeros(len(picked), np.int64) if keys.steps is None else keys.steps[picked],
        np.full(len(picked), table),
        rows.first + picked,
        some.lines,
        keys.endings[picked],
        faults.mask,
        keys.firsts[picked],
        keys.bare[picked],
        rows.first + picked,
    ]
    return TypedSteps(pa.record_batch(columns, schema=KEY_SCHEMA), values)


def read_values(rows: RawRows, roles: Roles, layout: TableLayout, faults: Faults) -> pa.RecordBatch:
    sources: dict[str, tuple[str, ...]] = {
        layout.renamed.get(ours, ours): (theirs,) for ours, theirs in roles.extras.items()
    }
    sources |= {layout.renamed.get(role, role): names for role, names in roles.columns.items()}
    columns: list[pa.Array] = []
    for field, (name, kind) in zip(layout.schema, layout.kinds.items(), strict=True):
        if name == "action_logp" and "action_prob" in roles:
            actions = decode(columns[layout.schema.get_field_index("actions")], layout.spec.action)
            column = _log_of(rows, roles.columns["action_prob"][0], actions, faults)
        elif name in sources:
            column = _read(rows, sources[name], kind, faults, name)
        elif name == "obs" and isinstance(kind, Tensor) and not kind.shape:
            column = pa.array(np.zeros(len(rows), kind.dtype))
        else:
            column = pa.nulls(len(rows), field.type)
        if name in ("obs", "actions") and name in sources:
            complaint = (f"gives no {name}, which every step needs", "Fill it in.")
            faults.add(mask_of(column.is_null()), sources[name][0], *complaint)
        columns.append(column)
    return pa.RecordBatch.from_arrays(columns, schema=layout.schema)


def _complaint(kind: Kind, role: str, origin: Origin) -> tuple[str, str]:
    """Why a cell does not fit `kind`, and the remedy."""
    cause, hint = f"is not {kind}, as the other values of {role} are", ""
    if isinstance(kind, Tensor) and not kind.shape:
        hint = " If the dataset's type is too narrow, convert all files into a new dataset."
        if np.dtype(kind.dtype).kind == "f":
            cause = f"is not a number ({kind})"
            hint = f" The decimal mark is {origin.decimal or '.'!r}; see {option('decimal')}." * (
                origin.unit == "line"
            )
    elif isinstance(kind, Tensor) and role in ("obs", "new_obs"):
        hint = f" To keep lists of uneven length as a column of their own, add {mapped(role, 'none')}."
    return cause, f"Correct it.{hint}" if origin.is_file else "Correct it, or filter such steps out."


def _read(rows: RawRows, names: tuple[str, ...], kind: Kind, faults: Faults, role: str) -> pa.Array:
    decimal = rows.origin.decimal
    if len(names) == 1:
        column, misfits = read_cells(rows.column(names[0]), kind, decimal)
        faults.add(misfits, names[0], *_complaint(kind, role, rows.origin))
        return column
    if isinstance(kind, DictOf | TupleOf) and len(kind.members) == len(names):
        members = dict(named_members(kind))
        ordered = list(members) if members.keys() == set(names) else names
        children = [
            _read(rows, (name,), member, faults, role)
            for name, member in zip(ordered, members.values(), strict=True)
        ]
        empty = np.logical_and.reduce([mask_of(child.is_null()) for child in children])
        return pa.StructArray.from_arrays(children, fields=list(arrow_type(kind)), mask=pa.array(empty))
    if not isinstance(kind, Tensor) or kind.size != len(names):
        complaint = (
            f"is in one of {len(names)} columns, but {role} is {kind}",
            f"Check {mapped(role, '...')}.",
        )
        faults.add(np.ones(len(rows), bool), names[0], *complaint)
        return read_cells(pa.nulls(len(rows)), kind, None)[0]
    values, known = np.empty((len(rows), len(names)), kind.dtype), np.empty((len(names), len(rows)), bool)
    sound = np.ones(len(rows), bool)
    for index, name in enumerate(names):
        values[:, index], known[index], misfits = read_scalars(rows.column(name), kind.dtype, decimal)
        faults.add(misfits, name, *_complaint(Tensor(kind.dtype, ()), role, rows.origin))
        sound &= ~misfits
    whole, some = np.asarray(known.all(axis=0)), np.asarray(known.any(axis=0)) & sound
    if values.dtype.kind == "f" and (whole != some).any():  # pandas writes NaN as an empty cell.
        values[~known.T], whole = np.nan, some
        faults.remarks.add(f"Some cells of {role} are empty beside others that are not, and are read as NaN.")
    for name, present in zip(names, known, strict=True) if (whole != some).any() else ():
        faults.add(some & ~present, name, f"leaves a hole in {role}", "Fill it in.")
    values = values[whole].reshape(-1, *kind.shape)
    return spread_out(encode(values, kind, len(values), role), whole)


def _log_of(rows: RawRows, name: str, actions: Nest, faults: Faults) -> pa.Array:
    """Continuous actions have densities, which may be above 1."""
    values, known, misfits = read_scalars(rows.column(name), "float64", rows.origin.decimal)
    floats = (np.ma.filled(leaf, 0) for leaf in leaves(actions) if leaf.dtype.kind == "f")
    is_density = any((np.abs(leaf - np.floor(leaf)) > 0).any() for leaf in floats)
    possible = (values > 0) & (np.isfinite(values) if is_density else values <= 1)
    complaint = (
        "is not a density above 0" if is_density else "is not a probability above 0 and at most 1",
        f"Correct it or, for a logarithm, use {mapped('action_logp')}. {mapped('action_prob', 'none')} "
        "keeps the column as it is.",
    )
    faults.add(misfits | (known & ~possible), name, *complaint)
    return pc.ln(pa.array(values, mask=~possible))
