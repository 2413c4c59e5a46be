"""Counting the types of a table's cells, and deciding from that the columns of its steps."""

import collections
import contextlib
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.arrays import with_spaces
from rollbeam.episodes.coerce import (
    ANY_DICT,
    ANY_TUPLE,
    MOST_SHAPES,
    TIMESTAMP,
    Kind,
    TypeCounts,
    adopted,
    as_space,
    grown,
    holds,
    infer,
    plain_kind,
)
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema, Spec
from rollbeam.episodes.spaces import DictOf, Tensor, Text
from rollbeam.errors import DataError, mapped
from rollbeam.io import limits
from rollbeam.io.dataset.amending import Amendment, Outgrown
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.sources.contract import Notes
from rollbeam.io.steps.cells import (
    PLAIN,
    UNTYPED,
    TooManyKeys,
    is_marked,
    split_lists,
    split_objects,
    struct_members,
    type_of,
)
from rollbeam.io.steps.names import KEYS, Roles, shown, vector_names
from rollbeam.io.steps.numbers import OTHER, as_times, from_arrow, from_text, matching, only
from rollbeam.io.steps.rows import RawRows

_NESTS: dict[str, Kind] = {"{": ANY_DICT, "[": ANY_TUPLE}
_DEEPEST_TUPLE = 6
FLOAT = Tensor("float64", ())
# A table with no observations has the one state 0.
NO_STATE = Tensor("int64", ())
_UNTALLIED = (*KEYS, "rewards", "action_logp", "action_prob", "infos")


def tally_of(
    source: pa.Field, column: pa.Array, decimal: str | None, is_step: bool, depth: int = 0
) -> TypeCounts:
    """Count the types of a column's cells.

    What the source calls a string is text whatever it spells, unless it is a whole `is_step` value.
    """
    limits.check_nesting(depth)
    tally, kind, present = TypeCounts(), column.type, len(column) - column.null_count
    is_text = kind == pa.string()
    if not present:
        return tally
    if is_text and (depth or not is_step) and not is_marked(source, UNTYPED):
        return TypeCounts(collections.Counter({Text(): present}), has_names=True)
    if pa.types.is_struct(kind):
        tally.counts[ANY_DICT], tally.is_plain = present, True
        tally.members = _member_tallies(column, is_step, depth)
        return tally
    if pa.types.is_temporal(kind) or kind == pa.large_binary():
        tally.counts[kind] = present
        return tally
    tensors = from_text(column, decimal) if is_text else from_arrow(column)
    if tensors.has_padded:
        return TypeCounts(collections.Counter({Text(): present}), has_names=True)
    tally.is_plain = is_text or is_marked(source, PLAIN)
    if tensors.shapes == [()]:
        tally.note_range(tensors.select(tensors.codes == 0, 1))
    elif tally.is_plain:
        tally.note_range(tensors.values)
    counts = np.bincount(tensors.codes[tensors.codes >= 0])
    for code in np.argsort(-counts, kind="stable")[: min(MOST_SHAPES, np.count_nonzero(counts))].tolist():
        tally.counts[Tensor(tensors.values.dtype.name, tensors.shapes[code])] += int(counts[code])
    others = tensors.codes == OTHER
    if is_text and others.any():
        words = pc.utf8_trim_whitespace(only(column, others))
        tally.has_names, tally.first_word = (
            not is_marked(source, UNTYPED),
            words[int(others.argmax())].as_py()[:80],
        )
        # Lists that are no tensor are how JSON writes a tuple. In other columns they stay text.
        for opening in "{[" if is_step and depth < _DEEPEST_TUPLE else "{":
            if pc.starts_with(words, opening).true_count:
                with contextlib.suppress(TooManyKeys):
                    members, valid = split_objects(words, opening)
                    tally.add(TypeCounts(members=_member_tallies(members, is_step, depth)))
                    tally.counts += collections.Counter({_NESTS[opening]: int(valid.sum())})
                    others &= ~valid
    if others.any() and not is_step:
        others &= ~_count_uneven(tally, source, column, others, depth)
    if others.any():
        tally.counts[Text()] = int(others.sum())
    return tally


def _count_uneven(tally: TypeCounts, source: pa.Field, column: pa.Array, among: Array, depth: int) -> Array:
    """Count the cells that are lists of lists of numbers, if these all are. Returns which."""
    if column.type == pa.string():
        among = among & matching(column, r"^\[\s*\[")
    if among.any():
        _, field, members = split_lists(source, column.filter(among))
        if (kind := _list_type(tally_of(field, members, None, False, depth + 1))) is not None:
            tally.counts[pa.list_(pa.field("element", kind))] += int(among.sum())
            return among
    return np.zeros(len(column), bool)


def _list_type(seen: TypeCounts) -> pa.DataType | None:
    """The type for cells that are all lists of numbers, of any lengths but as many levels."""
    ranks, dtypes = set(), []
    for kind in seen.counts:
        rank = 0
        while isinstance(kind, pa.ListType):
            rank, kind = rank + 1, plain_kind(kind.value_type)
        if not isinstance(kind, Tensor) or not rank + len(kind.shape):
            return None
        if kind.size:
            ranks.add(rank + len(kind.shape))
            dtypes.append(kind.dtype)
    if len(ranks) != 1:
        return None
    listed = pa.from_numpy_dtype(np.result_type(*dtypes))
    for _ in range(ranks.pop()):
        listed = pa.list_(pa.field("element", listed))
    return listed


def _with_lists(kind: Kind | None, seen: TypeCounts) -> Kind | None:
    """`kind` with lists in the place of the text that lists of uneven length would be."""
    if kind == Text():
        return _list_type(seen) or kind
    if not isinstance(kind, DictOf):
        return kind
    members = {name: _with_lists(member, seen.members[name]) or member for name, member in kind.members}
    if members == dict(kind.members):
        return kind
    flat = {name: each for name, each in members.items() if isinstance(each, Tensor) and each.shape}
    lists = {name: _list_type(TypeCounts.of(each)) or pa.string() for name, each in flat.items()}
    return pa.struct({name: lists.get(name) or type_of(each) for name, each in members.items()})


def _member_tallies(column: pa.StructArray, is_step: bool, depth: int) -> dict[str, TypeCounts]:
    members = zip(column.type, column.flatten(), strict=True)
    return {member.name: tally_of(member, values, None, is_step, depth + 1) for member, values in members}


def tally_of_times(source: pa.Field, column: pa.Array, decimal: str | None) -> TypeCounts:
    times = as_times(column)
    if times.null_count == len(times):
        return tally_of(source, column, decimal, True)
    tally = tally_of(source, column.filter(times.is_null()), decimal, True)
    tally.counts[TIMESTAMP] += len(times) - times.null_count
    return tally


def _fits_nested(held: Kind | None, seen: TypeCounts) -> bool:
    """Whether a dataset's column of lists, or of structs with lists, can take the values seen."""
    if isinstance(held, pa.ListType):
        both = TypeCounts.of(held)
        both.add(seen)
        return bool(_list_type(both) == held)
    if not isinstance(held, pa.StructType) or seen.counts.keys() != {ANY_DICT}:
        return False
    members = dict(struct_members(held))
    return all(
        name in members and (_fits_nested(members[name], each) or holds(members[name], infer(name, each)))
        for name, each in seen.members.items()
    )


@dataclass(frozen=True)
class TableLayout:
    """The kind of each step column. `renamed` has the extras whose name in `Roles` was taken.

    `names` is as in `Spec`.
    """

    kinds: Mapping[str, Kind]
    renamed: Mapping[str, str]
    names: Mapping[str, tuple[str, ...]]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, type_of(kind)) for name, kind in self.kinds.items()])

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(
            {
                name: kind
                for name, kind in self.kinds.items()
                if name in ("obs", "actions") or (name != "new_obs" and not _is_plain(kind))
            },
            names=self.names,
        )


def _is_plain(kind: Kind) -> bool:
    return isinstance(kind, pa.DataType | Text) or (isinstance(kind, Tensor) and not kind.shape)


def tally_rows(rows: RawRows, roles: Roles, wanted: Container[str] | None = None) -> dict[str, TypeCounts]:
    """Count the types in each of the table's columns whose type is not fixed. `wanted` limits the extras."""
    role_of = {
        name: role for role, names in roles.columns.items() for name in names if role not in _UNTALLIED
    }
    extras = {theirs for ours, theirs in roles.extras.items() if wanted is None or ours in wanted}
    tallies, decimal = {}, rows.origin.decimal
    for source, column in zip(rows.batch.schema, rows.batch.columns, strict=True):
        try:
            if role_of.get(source.name) == "timestamp":
                tallies[source.name] = tally_of_times(source, column, decimal)
            elif source.name in role_of or source.name in extras:
                tallies[source.name] = tally_of(source, column, decimal, source.name in role_of)
        except DataError as error:
            place = rows.origin.place(int(rows.lines[0]))
            raise DataError(error, place=f"{place} onwards, column {source.name!r}") from error
    return tallies


@dataclass(frozen=True)
class TableContents:
    """One table's name, the roles of its columns and the counts of their types."""

    name: str
    roles: Roles
    tallies: Mapping[str, TypeCounts]


def _sum(tables: Iterable[tuple[TableContents, str]]) -> TypeCounts:
    total = TypeCounts()
    for table, column in tables:
        total.add(table.tallies.get(column, TypeCounts()))
    return total


def _role_kind(tables: Sequence[TableContents], *roles: str) -> Kind | None:
    """One kind for these roles in all tables. Several columns of numbers make a vector, others a dict."""
    groups = [(table, table.roles.columns[role]) for table in tables for role in roles if role in table.roles]
    spread = [(table, names) for table, names in groups if len(names) > 1]
    whole = _sum((table, names[0]) for table, names in groups if len(names) == 1)
    if not spread:
        kind = infer(roles[0], whole)
        if kind == Text() and whole.first_word.startswith(("[", "array(")) and "..." in whole.first_word:
            raise DataError(
                f"numpy left values out of {whole.first_word!r}",
                "Write the table again, with .tolist() on each array.",
                place=f"{groups[0][0].name}, column {groups[0][1][0]!r}",
            )
        return None if kind is None else as_space(kind)
    first, names = spread[0]
    for table, others in spread:
        if len(others) != len(names):
            raise DataError(
                f"{shown(others)} are {len(others)} columns, but {shown(names)} of {first.name} are "
                f"{len(names)}",
                f"Choose as many for each with {mapped(roles[0], 'A,B,...')}",
                place=table.name,
            )
    seen = [_sum((table, group[i]) for table, group in spread) for i in range(len(names))]
    found = [infer(roles[0], each) for each in seen]
    scalars = [kind.dtype for kind in found if isinstance(kind, Tensor) and not kind.shape]
    if len(scalars) + found.count(None) == len(found):
        vector = _sum((table, name) for table, group in spread for name in group)
        vector.counts = collections.Counter(Tensor(dtype, (len(names),)) for dtype in scalars)
        return infer(roles[0], vector)
    return DictOf(tuple((name, as_space(kind or Text())) for name, kind in zip(names, found, strict=True)))


def decide_layout(
    tables: Sequence[TableContents],
    held: Mapping[str, Kind],
    notes: Notes,
    spaces: Spec | None = None,
    wanted: Container[str] | None = None,
    names: Mapping[str, tuple[str, ...]] | None = None,
) -> TableLayout:
    """Decide the step columns and their types, for all these tables together.

    `held` has the destination's kinds, which the tables take where they can, as they do `spaces`.
    `names` are those of the vectors' columns, if not the first table's.
    """
    given = {role for table in tables for role in table.roles.columns}
    for table in tables:
        if "obs" not in table.roles and given & {"obs", "new_obs"}:
            raise DataError(
                "no column has a usual name for obs, which the other rows have. The columns are "
                f"{shown(table.roles.names)}",
                f"Name it with {mapped('obs')}.",
                place=table.name,
            )
    obs, actions = _role_kind(tables, "obs", "new_obs"), _role_kind(tables, "actions")
    kinds: dict[str, Kind] = {}
    for name, kind in (("obs", obs), ("actions", actions)):
        target = spaces.spaces[name] if spaces else held.get(name)
        kinds[name] = (kind if target is None or name not in given else adopted(kind, target)) or NO_STATE
    kinds |= {"rewards": FLOAT, "new_obs": kinds["obs"]}
    if given & {"action_logp", "action_prob"}:
        kinds["action_logp"] = FLOAT
    if "infos" in given:
        kinds["infos"] = Text()
    columns: dict[str, list[tuple[TableContents, str]]] = {}
    for table in tables:
        times = {"timestamp": table.roles.columns["timestamp"][0]} if "timestamp" in table.roles else {}
        for ours, theirs in {**times, **table.roles.extras}.items():
            if ours not in kinds and (wanted is None or ours in wanted):
                columns.setdefault(ours, []).append((table, theirs))
    renamed = {}
    for name, sources in columns.items():
        seen, kept = _sum(sources), name
        kind = _with_lists(infer(sources[0][1] if name == "timestamp" else name, seen, held.get(name)), seen)
        if _fits_nested(held.get(name), seen):
            kind = held[name]
        while kept in held and not holds(held[kept], kind):
            is_list = isinstance(kind, pa.ListType)
            kept += "_" + (kind.dtype if isinstance(kind, Tensor) else "list" if is_list else "text")
            kind = kind if isinstance(kind, Tensor) or is_list else Text()
            while kept in columns:
                kept += "_"
        if kept != name:
            renamed[name] = kept
            notes.warn(
                f"Column {name!r} is {held[name]} in the dataset, which cannot hold the new values. "
                f"They are in {kept!r}. To have them in one column, convert all files into a new dataset."
            )
        kind = adopted(kind, held[kept]) if kept in held else kind
        if kind is not None:
            kinds[kept] = kind
        if name == "timestamp" and wanted is None and kind not in (None, TIMESTAMP):
            notes.warn(
                "The timestamp column is not all ISO 8601 times or Unix seconds, so it is kept as it is "
                f"({kind})."
            )
    return TableLayout(kinds, renamed, vector_names([table.roles for table in tables], names or {}))


def check_room(tables: Sequence[TableContents], schema: RowSchema) -> None:
    """Raises `Outgrown` if a dataset has integers for observations or actions, and these have fractions."""
    spaces = {}
    for roles in (("obs", "new_obs"), ("actions",)):
        held, seen = schema.spec.spaces[roles[0]], TypeCounts()
        for table, names in (
            (table, table.roles.columns.get(role, ())) for table in tables for role in roles
        ):
            for name in names:
                tally = table.tallies.get(name, TypeCounts())
                seen.add(
                    TypeCounts(members={name: tally}) if names[1:] and isinstance(held, DictOf) else tally
                )
        spaces[roles[0]] = grown(held, seen)
    if any(space != schema.spec.spaces[name] for name, space in spaces.items()):

        def amender(index: EpisodeIndex) -> Amendment | None:
            change, state = functools.partial(with_spaces, declared=Spec(spaces)), index.log.state
            return Amendment(state.files, change, retypes=True) if state.schema == schema else None

        raise Outgrown(
            "it has fractions where the dataset has only whole numbers",
            "Convert into a new dataset.",
            place=tables[0].name,
        ).mended_by(amender)
