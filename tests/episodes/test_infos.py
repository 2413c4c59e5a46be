import json
import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rollbeam.episodes.infos import decode_info, encode_info, slot_info
from rollbeam.errors import DataError

NUMPY = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
KEYS = st.text(max_size=3) | st.sampled_from(["$array", "$dict", "$float", "dtype", 3, None, (1, "a")])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | NUMPY
    | NUMPY.filter(lambda array: array.size).map(lambda array: array.flat[0]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=6,
)


def exact(value):
    """A form that compares types, dtypes and signs of zero, and in which NaN equals itself."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.name, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return {key: exact(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [exact(member) for member in value]
    return type(value), repr(value)


def strictly(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@settings(max_examples=100)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_info_comes_back_exactly_from_strict_json(info):
    text = encode_info(info)
    strictly(text)
    assert exact(decode_info(text)) == exact(info)


@pytest.mark.parametrize(
    "value",
    [
        np.array(["a", "bc"]),
        np.str_("word"),
        np.array([b"a", b"\xff"]),
        np.bytes_(b""),
        np.array([None, [1, 2], math.inf], object),
        np.array([1, 2], np.longdouble) / 3,
        "\ud800",
    ],
    ids=ascii,
)
def test_rarer_values_come_back(value):
    assert exact(decode_info(encode_info({"x": value}).encode().decode())["x"]) == exact(value)


def test_the_encoding_is_the_documented_one():
    info = {
        "plain": [1, 0.5, "a", None],
        "array": np.array([[1.5], [np.nan]], np.float32),
        "scalar": np.int8(3),
        "limit": -math.inf,
        "raw": b"hi",
        "pair": (1, 2),
        "by_number": {1: "a"},
        "other": range(3),
    }
    assert strictly(encode_info(info)) == {
        "plain": [1, 0.5, "a", None],
        "array": {"$array": [1.5, {"$float": "nan"}], "dtype": "float32", "shape": [2, 1]},
        "scalar": {"$scalar": 3, "dtype": "int8"},
        "limit": {"$float": "-inf"},
        "raw": {"$bytes": "aGk="},
        "pair": {"$tuple": [1, 2]},
        "by_number": {"$dict": [[1, "a"]]},
        "other": "range(0, 3)",
    }


def test_an_info_that_contains_itself_is_cut():
    info = {"a": 1}
    info["self"] = info
    assert decode_info(encode_info(info)) == {"a": 1, "self": "..."}


@pytest.mark.parametrize(
    "text", ["{", '{"$array": "AAAAAAAAAAA=", "dtype": "O", "shape": [1]}', '{"$scalar": 1}']
)
def test_damaged_text_is_a_data_error(text):
    with pytest.raises(DataError, match="not an encoded info"):
        decode_info(text)


def test_unbatching_undoes_gymnasiums_batching():
    infos = [{"a": 0, "deep": {"b": 1.5}, "_own": 1}, {}, {"deep": {"c": "x"}, "a": 7, 3: "three"}]
    vector, batched = gym.vector.VectorEnv(), {}
    vector.num_envs = 3
    for slot, info in enumerate(infos):
        batched = vector._add_info(batched, info, slot)
    assert [slot_info(batched, slot, 3) for slot in range(3)] == infos


def test_values_without_a_mask_belong_to_every_slot():
    assert slot_info({"lives": np.array([3, 2]), "level": "one"}, 1, 2) == {"lives": 2, "level": "one"}
