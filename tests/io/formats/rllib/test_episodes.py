import base64
import json
import random
import zlib

import msgpack
import msgpack_numpy
import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.spaces import Discrete, MultiDiscrete, Tensor, TupleOf, make_box
from rollbeam.errors import DataError
from rollbeam.io.formats.rllib import episodes
from rollbeam.io.sources.contract import CutShort
from tests.support.rllib_files import assert_recording, box_map, chunk_state, mutated, npy_text, write_chunks
from tests.support.sources import read_source


@pytest.mark.parametrize(
    "name",
    [
        "cartpole_episodes_complete",
        "cartpole_episodes_cut",
        "dict_episodes",
        "tuple_episodes",
        "lstm_episodes",
    ],
)
def test_recordings_read_as_what_the_environment_produced(samples, name):
    source = samples / "rllib-recorded" / name
    read = read_source(source)
    assert (read.format, read.notes.warnings) == ("rllib-episodes", [])
    assert_recording(read.episodes, json.loads((source / "expected.json").read_text()))
    assert isinstance(read.episodes[0].spec.action, Discrete)
    assert type(read.episodes[0].spec.observation) is not Tensor


@pytest.mark.parametrize("finalized", [False, True])
@pytest.mark.parametrize("lookback", [0, 2])
def test_chunks_join_without_their_lookback(tmp_path, monkeypatch, finalized, lookback):
    monkeypatch.setattr(episodes, "_TASK_BYTES", 1000)
    later = {"lookback": lookback, "finalized": finalized}
    write_chunks(
        tmp_path, 1, [chunk_state("a", 0, 3), chunk_state("b", 0, 0), chunk_state("a", 3, 5, **later)]
    )
    write_chunks(tmp_path, 2, [chunk_state("a", 5, 9, **later), chunk_state("a", 9, 9, True)])
    read = read_source(tmp_path)
    (episode,) = read.episodes
    assert read.tasks > 1 and not read.notes.warnings and episode.terminated[0]
    assert episode.obs[:, 0].tolist() == episode.rewards.tolist() == episode.t.tolist() == list(range(9))
    assert episode.new_obs[:, 0].tolist() == list(range(1, 10))
    assert (episode.actions.dtype, episode.actions.tolist()) == (np.int64, [t % 2 for t in range(9)])
    assert (-episode.column("action_logp")).tolist() == list(range(9))
    assert list(map(decode_info, episode.column("infos"))) == [{"after": t} for t in range(9)]
    assert episode.spec.observation == make_box("float32", (2,), 0, 1000)
    assert not episode.spec.actions_as_logged


def with_observations(values, space):
    state = chunk_state("a", 0, len(values) - 1, True)
    state["observations"] |= {"data": values, "space": space}
    return state


THREE = {"space": "discrete", "n": 3, "start": 0}


@pytest.mark.parametrize(
    ("values", "stored", "space"),
    [
        (
            [(0, 1), (np.int64(2), 0)],
            {"space": "tuple", "spaces": [THREE, THREE]},
            TupleOf((Discrete("int64", (), 3),) * 2),
        ),
        (
            [np.int64([0, 1])] * 2,
            {"space": "multi-discrete", "nvec": npy_text(np.int64([2, 5])), "dtype": "<i8"},
            MultiDiscrete("int64", (2,), (2, 5), (0, 0)),
        ),
        ([np.float32([0.5]), np.float64([0.1])], box_map(0, 1, (1,)), make_box("float64", (1,), 0, 1)),
        ([np.float32([0, 1, 0])] * 2, THREE, Tensor("float32", (3,))),
        ([np.array([1, 2], ">f4")] * 2, {"space": "repeated"}, Tensor("float32", (2,))),
    ],
    ids=["tuple", "multi-discrete", "wider than declared", "flattened", "big-endian"],
)
def test_a_declared_space_is_kept_where_it_describes_the_values(tmp_path, values, stored, space):
    write_chunks(tmp_path, 1, [with_observations(values, stored)])
    (episode,) = read_source(tmp_path).episodes
    assert episode.spec.observation == space
    assert np.array_equal(np.ravel(episode.new_obs), np.ravel(values[1]))


def test_continuous_actions_are_marked_and_infos_keep_their_types(tmp_path):
    state = chunk_state("a", 0, 1, True) | {"agent_id": "red"}
    state["actions"] |= {"data": [np.float32([2.5])], "space": box_map(-1, 1, (1,))}
    state["infos"]["data"][1] = {3: np.uint8([1, 2]), "ok": np.bool_(False)}
    write_chunks(tmp_path, 1, [state])
    (episode,) = read_source(tmp_path).episodes
    assert episode.spec.actions_as_logged and episode.actions.tolist() == [[2.5]]
    assert repr(decode_info(episode.column("infos")[0])) == repr(state["infos"]["data"][1])
    assert episode.column("agent_id").tolist() == ["red"]


def test_repeats_are_dropped_in_one_run_and_across_runs(cli, tmp_path):
    buffer = [chunk_state("a", 0, 4, True), chunk_state("b", 0, 2), chunk_state("b", 2, 5, True, 1)]
    dropped = []
    for counter, count in enumerate([2, 3, 3], 1):
        write_chunks(tmp_path / "in", counter, buffer[:count], files=count)
        dropped.append(cli("convert", tmp_path / "in", tmp_path / "out", "--json").json["repeats_dropped"])
    read = read_source(tmp_path / "in")
    assert (dropped, read.notes.counts["repeats_dropped"]) == ([0, 6, 9], 15)
    for found in (read.episodes, rb.open_dataset(tmp_path / "out").episodes()):
        assert sorted((episode.ids[0], episode.rewards.tolist()) for episode in found) == [
            ("a", [0, 1, 2, 3]),
            ("b", [0, 1, 2, 3, 4]),
        ]


def test_lost_chunks_stay_gaps_and_are_reported(tmp_path):
    write_chunks(tmp_path, 1, [chunk_state("a", 0, 2), chunk_state("a", 5, 7, True), chunk_state("b", 1, 2)])
    read = read_source(tmp_path)
    assert read.rows["t"].to_pylist() == read.rows["rewards"].to_pylist() == [0, 1, 5, 6, 1]
    (warning,) = read.notes.warnings
    assert "4 step(s) in 2 gap(s)" in warning and "steps 2 to 4 of episode a" in warning


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def damaged(kind, canary):
    state, objects = chunk_state("a", 2, 4), np.array([Touch(canary)], object)
    match kind:
        case "object":
            state["observations"]["data"][1] = objects
        case "object in an info":
            state["infos"]["data"][1] = {"x": objects}
        case "object in a space":
            state["observations"]["space"]["low"] = npy_text(objects, allow_pickle=True)
        case "bomb in a space":
            state["observations"]["space"]["low"] = base64.b64encode(zlib.compress(bytes(1 << 20))).decode()
        case "short":
            state["rewards"]["data"].pop()
        case "shape":
            state["observations"] |= {"data": [np.float32([1, 2, 3])] * 3, "space": None}
        case "nesting":
            state["infos"]["data"][1] = json.loads("[" * 100 + "]" * 100)
        case "many":
            state["custom_data"] = [[None] * 900] * 3
        case "conflict":
            return chunk_state("a", 0, 1)
        case "not msgpack":
            return b"\xc1"
    return state


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("object", "never loaded"),
        ("object in an info", "never loaded"),
        ("object in a space", "never loaded"),
        ("bomb in a space", "over the limit"),
        ("short", "has 1 entries"),
        ("shape", "same form"),
        ("nesting", "nested deeper"),
        ("many", "more values than the limit"),
        ("conflict", "has other values"),
        ("not msgpack", "not a msgpack map"),
    ],
)
def test_a_bad_chunk_is_named_or_costs_only_itself(tmp_path, monkeypatch, kind, cause):
    monkeypatch.setattr(episodes, "MAX_BOUNDS_BYTES", 1 << 16)
    monkeypatch.setattr(episodes, "MAX_CHUNK_VALUES", 2000)
    states = [chunk_state("a", 0, 2), damaged(kind, tmp_path / "ran"), chunk_state("a", 4, 6, True)]
    (path,) = write_chunks(tmp_path, 1, states)
    with pytest.raises(DataError, match=f"{path}, row 1: .*{cause}"):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    assert read.rows["t"].to_pylist() == [0, 1, 4, 5] and len(read.notes.skipped) == 1
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_is_cut_short(tmp_path):
    first, second = write_chunks(tmp_path, 1, [chunk_state("a", 0, 2), chunk_state("b", 0, 2)], files=2)
    second.write_bytes(first.read_bytes()[:-20])
    with pytest.raises(CutShort, match=second.name):
        read_source(tmp_path)


@pytest.mark.parametrize("finalized", [False, True])
def test_mutated_cells_give_rows_or_a_clear_error(tmp_path, finalized):
    generator, outcomes = random.Random(0), set()
    cell = msgpack.packb(chunk_state("a", 1, 3, True, 1, finalized), default=msgpack_numpy.encode)
    for _ in range(250):
        (path,) = write_chunks(tmp_path, 1, [mutated(cell, generator)])
        try:
            outcomes.add(read_source(tmp_path, format="rllib-episodes").rows.num_rows)
        except DataError as error:
            assert f"{path}, row 0" in str(error)
            outcomes.add("error")
    assert outcomes == {2, "error"}
