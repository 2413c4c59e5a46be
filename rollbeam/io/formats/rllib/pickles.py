"""Pickled numpy arrays, and plain containers of them, read as data.

The opcodes are interpreted here. Nothing that a pickle names is imported or called, and the only
use of numpy is to view bytes whose dtype and shape have been checked.
"""

import math
import pickle
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io import limits

# A pickle can refer to one value many times. Real ones stay far below these multiples of their length.
_VALUES_PER_BYTE = 16
_BYTES_PER_BYTE = 256
_ALLOWANCE = 4096

_PLAIN_DTYPE = re.compile(r"b1|[iu][1248]|f(2|4|8|16)|U\d{1,8}")
RESTORE = "Restore the file, or record it again."
_RECORD_PLAIN_VALUES = "Record numeric arrays, or dicts and tuples of them."


@dataclass(slots=True)
class Stored:
    """A leaf of a pickle, with the place of its bytes when any other bytes there would be as valid."""

    value: Any
    start: int | None = None
    dtype: Any = None
    shape: tuple[int, ...] = ()  # In memory; `axes` turns it into the value's shape.
    axes: tuple[int, ...] = ()

    @property
    def span(self) -> slice | None:
        if self.start is None:
            return None
        return slice(self.start, self.start + self.dtype.itemsize * math.prod(self.shape))

    def read(self, pickles: Array) -> Array:
        """This leaf in each row of `pickles`, a byte matrix of pickles that differ only within spans."""
        values = _view(pickles[:, self.span], self.dtype).reshape(len(pickles), *self.shape)
        return values.transpose(0, *(axis + 1 for axis in self.axes))


def load_arrays(data: bytes) -> Any:
    """The value pickled in `data`. Arrays keep their dtype, and may be read-only views of `data`."""
    return _Reader(data).load(lambda leaf: leaf.value)


def locate_arrays(data: bytes) -> Any:
    """As `load_arrays`, but with a `Stored` for each leaf."""
    return _Reader(data).load(lambda leaf: leaf)


def checked_shape(shape: Any, itemsize: int = 1) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list) or not all(type(size) is int and size >= 0 for size in shape):
        raise DataError("an array's shape is not a list of sizes", "Check the file for damage.")
    if len(shape) > limits.MAX_AXES:
        raise DataError(
            f"an array has {len(shape)} axes, over the limit of {limits.MAX_AXES}",
            "Check the file for damage.",
        )
    # An empty axis must not hide a huge one.
    extent = itemsize * math.prod(min(size, 1 << 64) or 1 for size in shape)
    limits.check_size(extent, limits.MAX_DECOMPRESSED_BYTES, "an array's declared shape")
    return tuple(shape)


def _view(raw: Array, dtype: np.dtype[Any]) -> Array:
    # numpy misbehaves on a boolean byte other than 0 or 1.
    return np.asarray(raw != 0) if dtype.kind == "b" else raw.view(dtype)


def _damaged(cause: str) -> DataError:
    return DataError(f"the pickle is damaged: {cause}", RESTORE)


@dataclass(slots=True)
class _Bytes:
    content: memoryview
    start: int | None


@dataclass(slots=True)
class _Global:
    name: str


@dataclass(slots=True)
class _Dtype:
    code: str
    dtype: np.dtype[Any] | None = None  # Known once BUILD has given the byte order.


@dataclass(slots=True)
class _Rebuilt:
    stored: Stored | None = None  # Known once BUILD has given the contents.


_GLOBALS = {
    "numpy.dtype": "dtype",
    "numpy.ndarray": "ndarray",
    "collections.OrderedDict": "dict",
    # Protocol 2 has no opcode for bytes.
    "_codecs.encode": "encode",
    "__builtin__.bytes": "bytes",
    "builtins.bytes": "bytes",
    **{
        f"numpy.{core}.{module}.{name}": name
        for core in ("core", "_core")
        for module, name in [
            ("numeric", "_frombuffer"),
            ("multiarray", "_reconstruct"),
            ("multiarray", "scalar"),
        ]
    },
}

_NUMBERS = {
    opcode: (struct.Struct(layout), np.dtype(layout))
    for opcode, layout in [("BININT1", "B"), ("BININT2", "<H"), ("BININT", "<i"), ("BINFLOAT", ">d")]
}
# What each opcode does, and the width of its unsigned argument. Only constants come from `pickle`.
_OPCODES = {
    pickle.PROTO[0]: ("PROTO", 1),
    pickle.FRAME[0]: ("FRAME", 8),
    pickle.STOP[0]: ("STOP", 0),
    pickle.MARK[0]: ("MARK", 0),
    pickle.NONE[0]: ("NONE", 0),
    pickle.NEWTRUE[0]: ("TRUE", 0),
    pickle.NEWFALSE[0]: ("FALSE", 0),
    pickle.LONG1[0]: ("LONG", 1),
    pickle.BININT1[0]: ("BININT1", 0),
    pickle.BININT2[0]: ("BININT2", 0),
    pickle.BININT[0]: ("BININT", 0),
    pickle.BINFLOAT[0]: ("BINFLOAT", 0),
    pickle.SHORT_BINUNICODE[0]: ("TEXT", 1),
    pickle.BINUNICODE[0]: ("TEXT", 4),
    pickle.BINUNICODE8[0]: ("TEXT", 8),
    pickle.SHORT_BINBYTES[0]: ("BYTES", 1),
    pickle.BINBYTES[0]: ("BYTES", 4),
    pickle.BINBYTES8[0]: ("BYTES", 8),
    pickle.BYTEARRAY8[0]: ("BYTES", 8),
    pickle.EMPTY_TUPLE[0]: ("TUPLE0", 0),
    pickle.TUPLE1[0]: ("TUPLE1", 0),
    pickle.TUPLE2[0]: ("TUPLE2", 0),
    pickle.TUPLE3[0]: ("TUPLE3", 0),
    pickle.TUPLE[0]: ("TUPLE", 0),
    pickle.EMPTY_LIST[0]: ("LIST", 0),
    pickle.APPEND[0]: ("APPEND", 0),
    pickle.APPENDS[0]: ("APPENDS", 0),
    pickle.EMPTY_DICT[0]: ("DICT", 0),
    pickle.SETITEM[0]: ("SETITEM", 0),
    pickle.SETITEMS[0]: ("SETITEMS", 0),
    pickle.MEMOIZE[0]: ("MEMOIZE", 0),
    pickle.BINPUT[0]: ("PUT", 1),
    pickle.LONG_BINPUT[0]: ("PUT", 4),
    pickle.BINGET[0]: ("GET", 1),
    pickle.LONG_BINGET[0]: ("GET", 4),
    pickle.GLOBAL[0]: ("GLOBAL", 0),
    pickle.STACK_GLOBAL[0]: ("STACK_GLOBAL", 0),
    pickle.REDUCE[0]: ("REDUCE", 0),
    pickle.BUILD[0]: ("BUILD", 0),
}


class _Reader:
    def __init__(self, data: bytes) -> None:
        limits.check_size(len(data), limits.MAX_DECOMPRESSED_BYTES, "a pickle")
        self._data = memoryview(data)
        self._position = 0
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._values_left = min(_VALUES_PER_BYTE * len(data) + _ALLOWANCE, limits.MAX_CELL_ITEMS)
        self._bytes_left = min(_BYTES_PER_BYTE * len(data) + _ALLOWANCE, 3 * limits.MAX_DECOMPRESSED_BYTES)

    def load(self, on_leaf: Callable[[Stored], Any]) -> Any:
        if bytes(self._data[:2]) not in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise _damaged("it does not start as protocols 2 to 5 do")
        for _ in range(limits.MAX_CELL_ITEMS):
            code = self._take(1)[0]
            if code not in _OPCODES:
                raise DataError(
                    f"the pickle has opcode {code:#04x} at byte {self._position - 1}, which arrays never "
                    "use, so it is damaged or holds another kind of object",
                    _RECORD_PLAIN_VALUES,
                )
            opcode, width = _OPCODES[code]
            if opcode == "STOP":
                if len(self._stack) != 1 or self._below_marks or self._position != len(self._data):
                    raise _damaged("it does not hold exactly one value")
                return self._finish(self._stack[0], on_leaf, 0)
            self._step(opcode, int.from_bytes(self._take(width), "little") if width else 0)
        raise DataError(
            f"the pickle has more parts than the limit of {limits.MAX_CELL_ITEMS:,}",
            "Record long lists as arrays.",
        )

    def _step(self, opcode: str, argument: int) -> None:
        stack, start = self._stack, self._position
        match opcode:
            case "MEMOIZE" | "PUT":
                self._memo[argument if opcode == "PUT" else len(self._memo)] = self._top()
            case "GET":
                if argument not in self._memo:
                    raise _damaged(f"it refers to value {argument}, which it never stored")
                stack.append(self._memo[argument])
            case "TEXT":
                stack.append(_text(self._take(argument)))
            case "BYTES":
                stack.append(_Bytes(self._take(argument), start))
            case "BININT1" | "BININT2" | "BININT" | "BINFLOAT":
                layout, dtype = _NUMBERS[opcode]
                stack.append(Stored(layout.unpack(self._take(layout.size))[0], start, dtype))
            case "LONG":
                stack.append(Stored(int.from_bytes(self._take(argument), "little", signed=True)))
            case "NONE" | "TRUE" | "FALSE":
                stack.append(None if opcode == "NONE" else opcode == "TRUE")
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "TUPLE0" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "TUPLE":
                members = self._pop_to_mark()
                self._stack.append(tuple(members))
            case "LIST" | "DICT":
                stack.append([] if opcode == "LIST" else {})
            case "APPEND" | "APPENDS":
                members = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if not isinstance(self._top(), list):
                    raise _damaged("it appends to something that is not a list")
                self._top().extend(members)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._pop(2) if opcode == "SETITEM" else self._pop_to_mark())
            case "GLOBAL":
                stack.append(_allowed(self._line(), self._line()))
            case "STACK_GLOBAL":
                stack.append(_allowed(*self._pop(2)))
            case "REDUCE":
                stack.append(self._call(*self._pop(2)))
            case "BUILD":
                (state,) = self._pop(1)
                self._build(self._top(), state)

    def _take(self, count: int) -> memoryview:
        start = self._position
        self._position += count
        if self._position > len(self._data):
            raise _damaged("it ends early")
        return self._data[start : self._position]

    def _line(self) -> str:
        ahead = bytes(self._data[self._position : self._position + 256])
        return _text(self._take(len(ahead.partition(b"\n")[0]) + 1)[:-1])

    def _top(self) -> Any:
        if not self._stack:
            raise _damaged("an opcode has nothing to act on")
        return self._stack[-1]

    def _pop(self, count: int) -> list[Any]:
        first = len(self._stack) - count
        if first < 0:
            raise _damaged("an opcode has too little to act on")
        popped = self._stack[first:]
        del self._stack[first:]
        return popped

    def _pop_to_mark(self) -> list[Any]:
        if not self._below_marks:
            raise _damaged("a group ends that never began")
        members, self._stack = self._stack, self._below_marks.pop()
        return members

    def _spend(self, values: int, size: int) -> None:
        self._values_left -= values
        self._bytes_left -= size
        if self._values_left < 0 or self._bytes_left < 0:
            raise DataError(
                "the pickle repeats its values until they are far larger than itself, which is over the "
                "limit",
                "Check the file for damage.",
            )

    def _set_items(self, items: list[Any]) -> None:
        target = self._top()
        if not isinstance(target, dict) or len(items) % 2:
            raise _damaged("it sets items that are not a dict's keys and values")
        for key, value in zip(map(_pinned, items[::2]), items[1::2], strict=True):
            # Other keys can be made slow to hash.
            if isinstance(key, str):
                self._spend(0, len(key))
            elif not (isinstance(key, int | np.integer) and abs(int(key)) < 1 << 64):
                raise DataError("a pickled dict has a key that is not a string or an integer", "Use those.")
            target[key] = value

    def _call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(function, _Global) or not isinstance(arguments, tuple):
            raise _damaged("it calls something that is not a function")
        match function.name, arguments:
            case "dtype", (str(code), _, _):
                if not _PLAIN_DTYPE.fullmatch(code):
                    kind = {"O": "object", "V": "structured"}.get(code[:1], "unsupported")
                    raise DataError(
                        f"the pickle holds the {kind} dtype {code[:20]!r}, which is never loaded",
                        _RECORD_PLAIN_VALUES,
                    )
                return _Dtype(code)
            case "_frombuffer", (content, dtype, shape, "C" | "F" as order):
                return self._array(content, dtype, shape, fortran=order == "F")
            case "_frombuffer", (content, dtype, shape, "K", axes):
                return self._array(content, dtype, shape, axes=_sizes(axes))
            case "_reconstruct", (_Global(name="ndarray"), _, _):
                return _Rebuilt()
            case "scalar", (dtype, content):
                stored = self._array(content, dtype, ())
                stored.value = stored.value[()]
                return stored
            case "dict", ():
                return {}
            case "bytes", ():
                return _Bytes(memoryview(b""), None)
            case "encode", (str(text), "latin1"):
                self._spend(0, len(text))
                try:
                    return _Bytes(memoryview(text.encode("latin1")), None)
                except UnicodeError:
                    raise _damaged("its bytes are not Latin-1 text") from None
        raise _damaged(f"it calls {function.name} with arguments that numpy never writes")

    def _build(self, target: Any, state: Any) -> None:
        match target, state:
            case _Dtype(dtype=None), (_, "<" | ">" | "|" | "=" as order, None, None, None, *_):
                try:
                    target.dtype = np.dtype(order + target.code)
                except TypeError:
                    raise DataError(
                        f"this machine's numpy has no dtype {target.code!r}", "Record float64 values."
                    ) from None
            case _Rebuilt(stored=None), (_, shape, dtype, bool(fortran), content):
                target.stored = self._array(content, dtype, shape, fortran=fortran)
            case _:
                raise _damaged("it sets a state that numpy never writes")

    def _array(
        self, content: Any, pickled: Any, sizes: Any, fortran: bool = False, axes: Any = None
    ) -> Stored:
        if not isinstance(content, _Bytes) or not isinstance(pickled, _Dtype) or pickled.dtype is None:
            raise _damaged("an array lacks its bytes or its dtype")
        dtype, shape = pickled.dtype, checked_shape(_sizes(sizes), pickled.dtype.itemsize or 1)
        in_order = tuple(range(len(shape)))
        if axes is None:
            shape, axes = (shape[::-1], in_order[::-1]) if fortran else (shape, in_order)
        elif tuple(sorted(axes)) != in_order:
            raise _damaged("an array's axes are not a permutation")
        raw = np.frombuffer(content.content, np.uint8)
        if not dtype.itemsize and not shape:  # numpy's empty string.
            return Stored(np.array(""))
        if not dtype.itemsize or len(raw) != dtype.itemsize * math.prod(shape):
            raise _damaged(f"an array of {dtype} with shape {shape} has {len(raw)} bytes")
        self._spend(0, len(raw))
        is_text = dtype.kind == "U"
        if is_text:
            points = raw.view(dtype.str[0] + "u4")
            if ((points > 0x10FFFF) | (points >> 11 == 0x1B)).any():
                raise _damaged("an array of strings is not Unicode")
        value = _view(raw, dtype).reshape(shape).transpose(axes)
        return Stored(value, None if is_text or not len(raw) else content.start, dtype, shape, axes)

    def _finish(self, node: Any, on_leaf: Callable[[Stored], Any], depth: int) -> Any:
        """`node` as a tree, which undoes any sharing."""
        limits.check_nesting(depth)
        self._spend(1, 0)
        match node:
            case dict():
                return {key: self._finish(member, on_leaf, depth + 1) for key, member in node.items()}
            case tuple() | list():
                return type(node)([self._finish(member, on_leaf, depth + 1) for member in node])
            case (Stored() as leaf) | _Rebuilt(stored=Stored() as leaf):
                self._spend(0, getattr(leaf.value, "nbytes", 0))
                return on_leaf(leaf)
            case _Bytes(content=content):
                self._spend(0, len(content))
                return on_leaf(Stored(bytes(content)))
            case None | bool() | str():
                self._spend(0, len(node) if isinstance(node, str) else 0)
                return on_leaf(Stored(node))
        raise DataError("the pickle holds a type or an unfinished array, not data", _RECORD_PLAIN_VALUES)


def _text(raw: memoryview) -> str:
    try:
        return str(raw, "utf-8")
    except UnicodeError:
        raise _damaged("a string is not UTF-8") from None


def _allowed(module: Any, name: Any) -> _Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise _damaged("a global has no name")
    qualified = f"{module[:100]}.{name[:100]}"
    if qualified not in _GLOBALS:
        raise DataError(
            f"the pickle refers to {qualified!r}, which is never loaded, as it could run code",
            _RECORD_PLAIN_VALUES,
        )
    return _Global(_GLOBALS[qualified])


def _pinned(node: Any) -> Any:
    """The value of a number that serves as a size or key, so that its bytes are no longer free to vary."""
    if not isinstance(node, Stored):
        return node
    node.start = None
    return node.value


def _sizes(node: Any) -> tuple[int, ...]:
    if isinstance(node, tuple):
        # One more than the limit is enough for `checked_shape` to refuse.
        sizes = tuple(map(_pinned, node[: limits.MAX_AXES + 1]))
        if all(type(size) is int for size in sizes):
            return sizes
    raise _damaged("an array's shape or axes are not integers")
