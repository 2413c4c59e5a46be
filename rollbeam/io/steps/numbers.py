"""Parsing cells as numbers, tensors and times, whether they are text or Arrow values."""

import enum
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import offsets_of, spans
from rollbeam.episodes.coerce import TIMESTAMP
from rollbeam.episodes.columns import is_known, unpacked
from rollbeam.episodes.nests import Array
from rollbeam.io import limits
from rollbeam.io.sources.contract import is_number

NO_TEXT = pa.nulls(1, pa.string())[0]  # Making it from None would import pandas in every command.
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
EMPTY, OTHER = -1, -2
_TRIED_CELLS = 64
_ABSENT = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"]
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:[{0} '\x{{a0}}\x{{202f}}]\d{{3}})+(?:[{1}]\d*)?$"
_CALL = r"(?:np\.|numpy\.|torch\.)?(?:array|tensor|float\d*|u?int\d*|bool_?)\("
_KEYWORD = r",\s*(?:shape=\([\d, ]*\)|(?:dtype|device|requires_grad|grad_fn)=[^,()]*)"
_DATE = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_ISO = rf"^({_DATE})[T ]((?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{{1,6}})?)?)\d{{0,3}} ?"
_ZONE = r"(Z|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)"


class Token(enum.IntEnum):
    ABSENT = 0
    NUMBER = 1
    BOOLEAN = 2
    PADDED = 3  # As in 007: a number where one is needed, and otherwise a name.
    WORD = 4


_TOKEN_CODES = np.array([{Token.ABSENT: EMPTY, Token.WORD: OTHER}.get(token, 0) for token in Token])


@dataclass(frozen=True)
class Tensors:
    """Cells parsed as tensors, which may differ in shape.

    Row `i` has the shape `shapes[codes[i]]`, unless its code is `EMPTY` or `OTHER`.

    Its numbers are `values[offsets[i] : offsets[i + 1]]`.
    """

    codes: Array
    shapes: list[tuple[int, ...]]
    values: Array
    offsets: Array
    has_padded: bool = False

    def select(self, rows: Array, size: int) -> Array:
        """The values of the rows that this mask picks, each of which has `size`."""
        if not rows.all():
            return np.asarray(self.values[spans(self.offsets[:-1][rows], np.diff(self.offsets)[rows])])
        return self.values[: len(rows) * size]


def mask_of(flags: pa.Array) -> Array:
    return unpacked(flags.fill_null(False) if flags.null_count else flags)


def matching(text: pa.Array, pattern: str) -> Array:
    return mask_of(pc.match_substring_regex(text, pattern))


def only(text: pa.Array, rows: Array) -> pa.Array:
    return pc.if_else(pa.array(rows), text, NO_TEXT)


def is_absent(text: pa.Array) -> Array:
    return mask_of(pc.or_(text.is_null(), pc.is_in(pc.ascii_lower(text), pa.array(_ABSENT))))


def try_cast(column: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        if len(column) > _TRIED_CELLS:  # A cast that fails still visits every cell.
            column[:8].cast(kind)
        return column.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _filled(column: pa.Array) -> Array:
    if column.null_count:
        column = column.fill_null(pa.scalar(0).cast(column.type))
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _with_points(text: pa.Array, decimal: str) -> pa.Array:
    grouped = matching(text, _GROUPED.format("." if decimal == "," else ",", decimal))
    if grouped.any():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, rf"[^-+\d{decimal}]", ""), text)
    if decimal == ",":  # A point that is left makes the cell a word.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    return text


def _scalars(text: pa.Array, decimal: str | None, floats: pa.Array | None = None) -> tuple[Array, Array]:
    """Each cell's value and `Token`. The values are booleans or exact integers if all can be.

    `floats` are the cells, if they have been cast already.
    """
    text = _with_points(text, decimal) if decimal else text
    tokens = is_known(text).view(np.uint8)
    floats = floats or try_cast(text, pa.float64())
    if floats is None:
        text = pc.utf8_ltrim(pc.ascii_lower(pc.replace_substring(text, "\N{MINUS SIGN}", "-")), "+")
        true, false = (mask_of(pc.equal(text, word)) for word in ("true", "false"))
        tokens[~matching(text, f"^{_NUMBER}$")] = Token.WORD
        tokens[is_absent(text)] = Token.ABSENT
        tokens[true | false] = Token.BOOLEAN
        if not (tokens == Token.NUMBER).any():
            return true, tokens
        text = pc.if_else(true, "1", only(text, tokens == Token.NUMBER))
        floats = text.cast(pa.float64())
    values = _filled(floats)
    with np.errstate(invalid="ignore"):
        if (values != np.floor(values)).any():
            return values, tokens
    if (huge := np.abs(values) >= 2.0**63).any():  # Too long for an integer, so an id of some kind.
        huge &= matching(text, r"^-?\d+$") & ~mask_of(pc.equal(text, str(2**63 - 1)))
        tokens[huge] = Token.WORD
        text = only(text, ~huge)
    integers = try_cast(pc.ascii_ltrim(text, "+"), pa.int64())
    if integers is None:
        return values, tokens
    tokens[mask_of(pc.starts_with(text, "0")) & (_filled(pc.binary_length(text)) > 1)] = Token.PADDED
    return _filled(integers), tokens


def _unwrapped(text: pa.Array) -> pa.Array:
    """Python's, numpy's and torch's ways of printing numbers, as lists in square brackets."""
    # An accountant's (1.25) is negative, and no tuple.
    text = pc.replace_substring_regex(pc.replace_substring_regex(text, r"^\([\d.]+\)$", "?"), _KEYWORD, "")
    text = pc.replace_substring_regex(text, _CALL + r"([^()]*)\)", r"\1")
    text = pc.replace_substring_regex(text, r"np\.(True|False)_", r"\1")
    return pc.replace_substring(pc.replace_substring(text, "(", "["), ")", "]")


def _shape_of(skeleton: str) -> tuple[int, ...] | None:
    """The shape of brackets around zeros, such as `[[000][000]]`, if it is regular."""
    rank = len(skeleton) - len(skeleton.lstrip("["))
    if rank > limits.MAX_AXES:
        return None
    shape, inner = list[int](), "0"
    for depth in range(1, rank + 1):
        count, odd = divmod(skeleton.find("]" * depth) + depth - 1 - (rank - depth + 1), len(inner))
        if odd or count < 0:
            return None
        shape, inner = [count, *shape], f"[{inner * count}]"
    return tuple(shape) if inner == skeleton else None


def from_text(text: pa.Array, decimal: str | None) -> Tensors:
    floats = None if decimal else try_cast(text, pa.float64())
    text = text if floats else pc.utf8_trim_whitespace(text)
    if floats or not _all_listed(text):
        values, tokens = _scalars(text, decimal, floats)
        words = tokens == Token.WORD.value
        listed = rf"^(?:[\[(]|{_CALL}|{_NUMBER}(?:\s+{_NUMBER})+$)"
        if not (words.any() and matching(only(text, words), listed).any()):
            codes = _TOKEN_CODES.take(tokens)
            return Tensors(codes, [()], values, np.arange(len(text) + 1), Token.PADDED.value in tokens)
    return _from_lists_of_text(text)


def _all_listed(text: pa.Array) -> bool:
    return bool(pc.starts_with(text, "[").true_count == len(text) - text.null_count > 0)


def _from_lists_of_text(text: pa.Array) -> Tensors:
    absent = mask_of(text.is_null()) if _all_listed(text) else is_absent(text)
    text = only(text, ~absent) if absent.any() else text
    single = np.zeros(len(text), bool)
    if has_calls := pc.match_substring(text, "(").true_count:
        single = mask_of(pc.match_substring(text, "float32"))
        text = _unwrapped(text)
    inner = pc.ascii_trim(text, "[]")
    bracketed = mask_of(pc.starts_with(text, "["))
    plain = bracketed & mask_of(pc.ends_with(text, "]"))
    plain &= _filled(pc.subtract(pc.binary_length(text), pc.binary_length(inner))) == 2
    for mark in '[],"':
        if (found := pc.match_substring(inner, mark)).true_count:
            inner = pc.replace_substring(inner, mark, " ")
            plain &= ~mask_of(found) | (mark not in "[]")
    inner = pc.ascii_trim_whitespace(inner)
    lists = pc.ascii_split_whitespace(only(inner, mask_of(pc.not_equal(inner, ""))))
    sizes = _filled(pc.list_value_length(lists))
    values, tokens = _scalars(lists.flatten(), None)
    if Token.ABSENT in tokens:  # JSON has no NaN, and writers put null in its place.
        values = np.where(tokens == Token.ABSENT, np.nan, values)
    if has_calls and single[~absent].all():
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    distinct, codes = np.unique(np.where(bracketed | (sizes != 1), sizes, -1), return_inverse=True)
    shapes: list[tuple[int, ...]] = [(size,) if size >= 0 else () for size in distinct.tolist()]
    offsets = offsets_of(sizes)
    codes[np.searchsorted(offsets, np.flatnonzero(tokens == Token.WORD), "right") - 1] = OTHER
    codes[~bracketed & (mask_of(pc.match_substring(text, "]")) | (sizes == 0))] = OTHER
    if (nested := bracketed & ~plain & (codes >= 0)).any():
        skeletons = pc.replace_substring_regex(text.filter(nested), r"[^\[\]\s,]+", "0")
        encoded = pc.replace_substring_regex(skeletons, r"[\s,]+", "").dictionary_encode()
        found_shapes = [_shape_of(skeleton) for skeleton in encoded.dictionary.to_pylist()]
        counts = np.array([-1 if shape is None else math.prod(shape) for shape in found_shapes])
        indices = encoded.indices.to_numpy()
        codes[nested] = np.where(counts[indices] == sizes[nested], len(shapes) + indices, OTHER)
        shapes += [shape or () for shape in found_shapes]
    codes[absent] = EMPTY
    return Tensors(codes, shapes, values, offsets)


def from_arrow(column: pa.Array, depth: int = 0) -> Tensors:
    limits.check_nesting(depth)
    kind, absent = column.type, mask_of(column.is_null())
    if (regular := _from_fixed_lists(column)) is not None:
        return regular
    if isinstance(kind, LISTS):
        return _from_lists(column, absent, depth)
    if pa.types.is_decimal(kind):  # Through text, which gives the nearest float.
        return from_text(column.cast(pa.string()), None)
    if is_number(kind):
        return Tensors(np.where(absent, EMPTY, 0), [()], _filled(column), np.arange(len(column) + 1))
    return Tensors(np.where(absent, EMPTY, OTHER), [], np.zeros(0), np.zeros(len(column) + 1, np.int64))


def _from_fixed_lists(column: pa.Array) -> Tensors | None:
    """The quick way for cells whose type gives their shape, if nothing in them is null."""
    shape, values = list[int](), column
    while pa.types.is_fixed_size_list(values.type) and not values.null_count:
        shape, values = [*shape, values.type.list_size], values.flatten()
    if not 0 < len(shape) <= limits.MAX_AXES or values.null_count or not is_number(values.type):
        return None
    offsets = np.arange(len(column) + 1) * math.prod(shape)
    return Tensors(np.zeros(len(column), np.int64), [tuple(shape)], _filled(values), offsets)


def _from_lists(column: pa.Array, absent: Array, depth: int) -> Tensors:
    lengths = _filled(pc.list_value_length(column)).astype(np.int64)
    starts, members = offsets_of(lengths), column.flatten()
    if pa.types.is_floating(members.type) or pa.types.is_integer(members.type):
        # With no array of codes, which would be eight times the size of an image.
        values = np.asarray(members.to_numpy(zero_copy_only=False))
        distinct = np.unique(lengths)
        shapes: list[tuple[int, ...]] = [(size,) for size in distinct.tolist()]
        return Tensors(np.where(absent, EMPTY, distinct.searchsorted(lengths)), shapes, values, starts)
    inner = from_arrow(members, depth + 1)
    first = np.append(inner.codes, EMPTY)[np.where(lengths > 0, starts[:-1], len(members))]
    pairs, codes = np.unique(np.stack([lengths, first], 1), axis=0, return_inverse=True)
    shapes = [(size, *(inner.shapes[code] if code >= 0 else ())) for size, code in pairs.tolist()]
    uneven = np.flatnonzero((inner.codes != np.repeat(first, lengths)) | (inner.codes < 0))
    codes = codes.reshape(-1)
    codes[np.searchsorted(starts, uneven, "right") - 1] = OTHER
    codes[np.array([len(shape) > limits.MAX_AXES for shape in shapes] + [True] * 2)[codes]] = OTHER
    return Tensors(np.where(absent, EMPTY, codes), shapes, inner.values, inner.offsets[starts])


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
