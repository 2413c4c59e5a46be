import base64
import contextlib
import json
import pickle
import random
import struct
import tracemalloc
from collections import OrderedDict
from fractions import Fraction

import lz4.frame
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats.rllib.cells import is_packed, unpack
from rollbeam.io.formats.rllib.pickles import load_arrays
from tests.support.rllib_files import mutated, pack, pack_bytes

PROTOCOLS = [2, 3, 4, 5]
CUBE = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
NEST = OrderedDict(
    arrays=[CUBE, CUBE.T, CUBE.transpose(1, 2, 0), CUBE[:, ::2], CUBE.astype(">f8"), CUBE > 5, CUBE[:0]],
    again=CUBE,
    scalars=(np.float16(1.5), np.uint64(2**64 - 1), np.True_, np.array(7), np.str_("é"), np.str_("")),
    text=np.array(["ab", "😀"]),
    plain={1: None, "numbers": [0, 255, 256, -1, 2**31, -(2**70), -0.25, True], "empty": ((), [], {})},
)
FROM_BUFFER = np.zeros(1).__reduce_ex__(5)[0]
RECONSTRUCT, RECONSTRUCT_ARGUMENTS, _ = np.zeros(1).__reduce__()
SCALAR = np.float32(0).__reduce__()[0]
F4 = np.dtype("f4")


class Reduces:
    """Pickles as any call that the test asks for."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
        return
    assert type(found) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    else:
        assert found == expected


def refusal(load, data):
    """The message, once the refusal is shown to be one line and to take little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(DataError) as caught:
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("version", ["numpy1", "numpy2"])
def test_cells_packed_by_ray(samples, version):
    cells = json.loads((samples / "rllib-recorded/packed_cells" / f"{version}.json").read_text())["cells"]
    assert len(cells) >= 20
    for cell in cells:
        assert is_packed(cell["cell"])
        value = unpack(cell["cell"])
        assert (value.dtype.str, list(value.shape)) == (cell["dtype"], cell["shape"]), cell["name"]
        assert value.tolist() == cell["values"], cell["name"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nests_round_trip(protocol):
    assert_same(load_arrays(pickle.dumps(NEST, protocol)), NEST)


@settings(max_examples=60)
@given(st.data(), st.sampled_from(PROTOCOLS))
def test_any_array_round_trips(data, protocol):
    dtypes = st.sampled_from(["?", "u1", "<i2", ">u4", "<i8", "<f2", ">f4", "<f8"])
    array = data.draw(arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    assert_same(unpack(pack(array, protocol).encode()), array)


def test_large_array_spans_lz4_blocks_and_pickle_frames():
    frames = np.random.default_rng(0).integers(0, 3, (40, 84, 84), np.uint8)
    assert_same(unpack(pack(frames)), frames)
    zeros = np.zeros(4 << 20, np.uint8)
    assert_same(unpack(pack_bytes(pickle.dumps(zeros, 5), store_size=False)), zeros)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_code_runs(tmp_path, protocol):
    trap = Reduces(open, (str(tmp_path / "ran"), "w"))
    assert "io.open" in refusal(load_arrays, pickle.dumps({"obs": trap}, protocol))
    assert not (tmp_path / "ran").exists()


def rebuilt(shape, dtype, content):
    return Reduces(RECONSTRUCT, RECONSTRUCT_ARGUMENTS, (1, shape, dtype, False, content))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Fraction(1, 3), "fractions.Fraction"),
        (np.ma.array([1]), "numpy.ma"),
        (np.array([{}]), "object dtype"),
        (np.zeros(2, "i4,f4"), "structured dtype"),
        (np.zeros(2, "c8"), "'c8'"),
        ({1, 2}, "another kind of object"),
        (F4, "not data"),
        ({(1, 2): 3}, "key"),
        (Reduces(np.ndarray, ((1 << 30,),)), "calls ndarray"),
        (Reduces(bytes, (1 << 30,)), "calls bytes"),
        (Reduces(RECONSTRUCT, (np.ndarray, (1 << 30,), b"b")), "unfinished"),
        (Reduces(SCALAR, (F4, b"\0")), "has 1 bytes"),
        (Reduces(SCALAR, (np.dtype("U1"), b"\xff" * 4)), "not Unicode"),
        (Reduces(FROM_BUFFER, (bytes(8), F4, (1, 2), "K", (0, 0))), "permutation"),
        (Reduces(FROM_BUFFER, (bytes(8), F4, (-1,), "C")), "shape"),
        (rebuilt((1 << 27,), F4, b""), "has 0 bytes"),
        (rebuilt((0, 1 << 62), F4, b""), "limit"),
        (rebuilt((1,) * 100, F4, bytes(4)), "axes"),
        (rebuilt((1,), F4, [0]), "lacks its bytes"),
    ],
)
def test_other_values_are_refused_by_name(value, cause):
    assert cause in refusal(load_arrays, pickle.dumps(value, 5))


def test_booleans_are_zero_or_one():
    value = load_arrays(pickle.dumps(rebuilt((3,), np.dtype(bool), b"\0\1\7")))
    assert value.view(np.uint8).tolist() == [0, 1, 1]


def test_a_huge_memo_index_costs_nothing():
    index = struct.pack("<I", 2**32 - 1)
    assert load_arrays(b"\x80\x02K\x07r" + index + b"j" + index + b"\x86.") == (7, 7)


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "does not start"),
        (b"\x80\x04N.N.", "exactly one"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**62), "ends early"),
        (b"\x80\x04N" + b"\x85" * 5000 + b".", "nested deeper"),
        (b"\x80\x04]\x94h\x00a.", "contains itself"),
        (pickle.dumps(doubled(50)), "repeats"),
        (pickle.dumps([np.zeros(10_000)] * 5000, 5), "repeats"),
        (pickle.dumps(["x" * 80_000] * 5000, 5), "repeats"),
    ],
    ids=range(8),
)
def test_bombs_are_refused(data, cause):
    assert cause in refusal(load_arrays, data)


def test_stated_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELL_ITEMS", 100)
    monkeypatch.setattr(limits, "MAX_CELL_BYTES", 500_000)
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1 << 20)
    assert "limit of 100" in refusal(load_arrays, pickle.dumps(list(range(200))))
    assert "limit of 500,000" in refusal(unpack, "BCJNG" + "G" * 500_003)
    for store_size in (True, False):
        assert "limit of 1,048,576" in refusal(unpack, pack_bytes(bytes(32 << 20), store_size=store_size))


def test_damaged_packing():
    frame = lz4.frame.compress(pickle.dumps(CUBE))
    assert "base64" in refusal(unpack, pack(CUBE)[:-1])
    assert "base64" in refusal(unpack, "é")
    assert "LZ4" in refusal(unpack, "")
    assert "does not end" in refusal(unpack, base64.b64encode(frame[:-4]))
    assert "does not end" in refusal(unpack, base64.b64encode(frame + frame))


@pytest.mark.parametrize("cell", ["", "go left", "BCJN", b"\xff\x00", None, 3])
def test_other_cells_are_not_packed(cell):
    assert not is_packed(cell)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_mutations_give_a_value_or_a_data_error(protocol):
    generator = random.Random(protocol)
    outcomes = set()
    for value in (CUBE.transpose(1, 2, 0), NEST):
        data = pickle.dumps(value, protocol)
        for _ in range(400):
            try:
                load_arrays(mutated(data, generator))
                outcomes.add("value")
            except DataError as error:
                assert "\n" not in str(error)
                outcomes.add("refused")
            with contextlib.suppress(DataError):
                unpack(base64.b64encode(mutated(lz4.frame.compress(data), generator)))
    assert outcomes == {"value", "refused"}
