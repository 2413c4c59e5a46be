import base64
import json
import pickle
import random
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.episodes.nests import leaves, map_nest
from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats.rllib import cells
from rollbeam.io.formats.rllib.cells import unpack
from rollbeam.io.formats.rllib.columns import CellError, decode_column, decoded_row_bytes
from rollbeam.io.formats.rllib.pickles import load_arrays
from tests.support.rllib_files import (
    extension_field,
    mutated,
    pack,
    pack_bytes,
    pickled_column,
    tensor_column,
    write_rows,
)

CUBES = np.random.default_rng(0).normal(size=(7, 2, 3, 4)).astype(np.float32)
VARIABLE = "ray.data.arrow_variable_shaped_tensor"


def plain(values, kind=None):
    column = values if isinstance(values, pa.Array) else pa.array(values, kind)
    return pa.field("obs", column.type), column


def assert_nest(found, expected):
    assert type(found) is type(expected)
    assert not isinstance(expected, dict) or list(found) == list(expected)
    map_nest(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), found, expected)


def failure(field, column):
    with pytest.raises(CellError) as caught:
        decode_column(field, column)
    assert "\n" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    "name",
    [
        *(f"cartpole_rows_{kind}" for kind in ("default_files", "lz4", "plain", "random")),
        *(
            f"{kind}_rows"
            for kind in ("dict", "dict_action", "dict_flattened", "lstm", "pendulum", "pong", "tuple")
        ),
    ],
)
def test_recorded_rows_sum_to_what_was_sampled(samples, name):
    folder = samples / "rllib-recorded" / name
    expected = json.loads((folder / "expected.json").read_text())
    table = pa.concat_tables(pq.ParquetFile(path).read() for path in folder.rglob("*.parquet"))
    decoded = {field.name: decode_column(field, table[field.name].combine_chunks()) for field in table.schema}
    assert {len(leaf) for leaf in leaves(decoded)} == {expected["num_steps"]}
    for column in ("obs", "new_obs", "actions"):
        total = sum(np.sum(np.asarray(leaf), dtype=float) for leaf in leaves(decoded[column]))
        assert total == pytest.approx(expected[f"sum_{column}"], rel=1e-12)
    if name == "lstm_rows":
        shapes = {key: state.shape for key, state in decoded["state_out"].items()}
        assert shapes == {"h": (200, 1, 4), "c": (200, 1, 4)}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1", "?"])
def test_packed_cells_in_any_mix_of_layouts(protocol, dtype):
    values = (np.abs(CUBES) * 3).astype(int).astype(dtype)
    layouts = [np.array, np.asfortranarray, lambda cube: cube.transpose(1, 2, 0).copy().transpose(2, 0, 1)]
    field, column = plain([pack(layouts[row % 3](cube), protocol) for row, cube in enumerate(values)])
    expected = values.astype(values.dtype.newbyteorder("="))
    assert_nest(decode_column(field, column), expected)
    assert_nest(decode_column(field, column[2:5]), expected[2:5])
    assert decoded_row_bytes(field, column) == expected[0].nbytes


@pytest.mark.parametrize("kind", [pa.large_string(), pa.binary(), pa.string_view(), "dictionary"])
def test_packed_cells_in_any_string_type(kind):
    column = pa.array([pack(cube) for cube in CUBES[[0, 1, 0]]])
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    assert_nest(decode_column(*plain(column)), CUBES[[0, 1, 0]])


def test_like_cells_are_not_parsed_one_by_one(monkeypatch):
    parsed, locate = [], cells.locate_arrays
    monkeypatch.setattr(cells, "locate_arrays", lambda data: parsed.append(data) or locate(data))
    frames = np.random.default_rng(1).integers(0, 2, (400, 84, 84), np.uint8)
    column = [pack(frame) for frame in frames]
    assert_nest(decode_column(*plain(column)), frames)
    assert len(parsed) < 10
    column[390] = pack(frames[0, 1:])
    assert failure(*plain(column)).row == 390


def test_pickled_nests():
    rows = np.arange(40)
    expected = {
        "grid": CUBES[rows % 7],
        "pair": (rows.astype(np.int32), {"count": (rows - 3) ** 7, "half": rows / 2, "even": rows % 2 == 0}),
        "word": np.array(["é" * row for row in rows], object),
        "listed": np.stack([rows / 4, -rows / 4], axis=1),
        "nothing": {},
    }
    values = [map_nest(lambda leaf, row=row: leaf[row], expected) for row in rows]
    for value in values:
        value["listed"] = value["listed"].tolist()
        value["pair"][1].update({key: number.item() for key, number in value["pair"][1].items()})
    values[5] = dict(reversed(values[5].items()))
    assert_nest(decode_column(*pickled_column("obs", values)), expected)


def test_a_number_that_is_also_a_shape_is_not_read_by_position():
    class Shaped:
        def __init__(self, shape):
            self.shape = shape

        def __reduce__(self):
            return np.zeros(1).__reduce_ex__(5)[0], (bytes(6), np.dtype("u1"), self.shape, "C")

    assert failure(*pickled_column("obs", [(shape, Shaped(shape)) for shape in [(2, 3), (3, 2)]])).row == 1


def test_mixed_dtypes_widen_only_without_loss():
    column = [pack(np.float32([0.5])), pack(np.float64([0.1])), pack(np.int64([3]))]
    assert_nest(decode_column(*plain(column)), np.array([[0.5], [0.1], [3]]))
    assert failure(*plain([*column, pack(np.int64([2**53 + 1]))])).row == 3
    assert failure(*plain([column[2], pack(np.int64([2**53 + 1])), column[0]])).row == 1


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (None, "null"),
        ("go left", "base64"),
        (pack(CUBES[0])[:-8], "LZ4"),
        (pack(Fraction(1, 2)), "fractions.Fraction"),
        (pack(None), "NoneType"),
        (pack_bytes(b""), "damaged"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("row", [0, 4])
def test_a_bad_cell_is_named(cell, cause, row):
    column = [pack(cube) for cube in CUBES]
    column[row] = cell
    error = pickle.loads(pickle.dumps(failure(*plain(column))))
    assert (error.row, cause in str(error)) == (row, True)


@pytest.mark.parametrize("other", [CUBES[0].reshape(3, 2, 4), CUBES, {"obs": CUBES[0]}, "text"], ids=range(4))
def test_a_cell_of_another_form_is_named(other):
    error = failure(*plain([pack(CUBES[0]), pack(CUBES[1]), pack(other)]))
    assert (error.row, "first row" in str(error)) == (2, True)


def test_decoded_size_is_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 1 << 20)
    field, column = plain([pack(np.zeros(100_000, np.uint8))] * 11)
    assert "limit of 1,048,576" in str(failure(field, column))
    assert decoded_row_bytes(field, column) == 100_000
    assert decode_column(field, column[:10]).shape == (10, 100_000)


@pytest.mark.parametrize("metadata", [b"[2, 3, 4]", pickle.dumps((2, 3, 4), 5)])
@pytest.mark.parametrize(
    ("name", "storage"), [("arrow_tensor", pa.list_), ("arrow_tensor_v2", pa.large_list)]
)
def test_ray_tensors_whether_or_not_their_type_is_registered(metadata, name, storage):
    class Registered(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return metadata

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls(storage_type, f"ray.data.{name}")

    column = pa.array(CUBES.reshape(7, -1).tolist(), storage(pa.float32()))
    field = extension_field("obs", column.type, f"ray.data.{name}", metadata)
    assert_nest(decode_column(field, column[2:]), CUBES[2:])
    assert_nest(decode_column(field, column[:0]), CUBES[:0])
    wrapped = Registered(column.type, f"ray.data.{name}").wrap_array(column)
    assert_nest(decode_column(*plain(wrapped[2:])), CUBES[2:])


@pytest.mark.parametrize(
    "metadata",
    [b"", b"[2, 3]", b"[-2, -12]", b"[24.0]", b"{}", b"[" * 9999, b"\xff", pickle.dumps(Fraction(1))],
    ids=range(8),
)
def test_bad_tensor_shapes(metadata):
    _, column = tensor_column("obs", CUBES)
    field = extension_field("obs", column.type, "ray.data.arrow_tensor_v2", metadata)
    assert "shape" in str(failure(field, column))


def test_variable_shaped_tensors():
    rows = [{"data": list(range(row, row + 6)), "shape": [2, 3]} for row in range(2)]
    column = pa.array([*rows, {"data": list(range(6)), "shape": [3, 2]}])
    field = extension_field("obs", column.type, VARIABLE, b"2")
    assert_nest(decode_column(field, column[:2]), np.array([[[0, 1, 2], [3, 4, 5]], [[1, 2, 3], [4, 5, 6]]]))
    assert decode_column(field, column) is column


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_arrow_tensors(axes):
    values = CUBES.transpose(axes)
    storage = pa.FixedSizeListArray.from_arrays(pa.array(CUBES.reshape(-1)), 24)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=[axis - 1 for axis in axes[1:]])
    column = kind.wrap_array(storage)
    assert column.to_numpy_ndarray().shape == values.shape
    assert_nest(decode_column(*plain(column[1:])), values[1:])


def test_structs_and_lists():
    rows = [
        {"grid": [[row, 1], [2, 3]], "inner": {"on": row > 1, "word": "x"}, "cube": pack(CUBES[row])}
        for row in range(3)
    ]
    expected = {
        "grid": np.array([[[1, 1], [2, 3]], [[2, 1], [2, 3]]]),
        "inner": {"on": np.array([False, True]), "word": np.array(["x", "x"], object)},
        "cube": CUBES[1:3],
    }
    assert_nest(decode_column(*plain(pa.array(rows)[1:])), expected)
    assert failure(*plain([[pack(CUBES[0])] * 2, [pack(CUBES[0]), "BCJNGG"]])).row == 1


@pytest.mark.parametrize(
    "values",
    [
        [1, 2],
        [0.5, None],
        ["go", "stop"],
        [None],
        [],
        [[1], [1, 2]],
        [[1], None],
        [[1], [None]],
        [["a"]],
        [{"a": None}],
    ],
    ids=str,
)
def test_other_columns_are_unchanged(values):
    field, column = plain(values)
    assert decode_column(field, column) is column


def test_written_rows_read_back(tmp_path):
    columns = {
        "obs": [pack(cube) for cube in CUBES],
        "actions": CUBES,
        "state_out": pickled_column("state_out", CUBES),
    }
    paths = write_rows(tmp_path, 1, 3, columns, files=3)
    assert paths == sorted(tmp_path.glob("run-000001-00003/*-0.parquet"))
    table = pa.concat_tables(pq.read_table(path) for path in paths)
    for field in table.schema:
        assert_nest(decode_column(field, table[field.name].combine_chunks()), CUBES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layer", ["pickle", "frame"])
def test_a_mutated_cell_reads_as_it_does_alone_or_is_named(layer):
    generator = random.Random(0)
    value = (CUBES[0].transpose(1, 2, 0), {"n": np.int64(3), "x": 0.5, "k": 7, "on": np.ones(2, bool)})
    sound = pickle.dumps(value, 5) if layer == "pickle" else pack(value).encode()
    field = (pickled_column("obs", []) if layer == "pickle" else plain([b""]))[0]
    outcomes = set()
    for _ in range(400):
        if layer == "pickle":
            cell, load = mutated(sound, generator), load_arrays
        else:
            cell, load = base64.b64encode(mutated(base64.b64decode(sound), generator)), unpack
        try:
            found = decode_column(field, pa.array([sound, cell, sound], field.type))
        except DataError as error:
            assert error.row == 1
            outcomes.add("refused")
            continue
        for row, expected in enumerate([value, load(cell), value]):
            map_nest(
                lambda stacked, one, row=row: np.testing.assert_array_equal(stacked[row], one),
                found,
                expected,
            )
        outcomes.add("value")
    assert outcomes == {"value", "refused"}
