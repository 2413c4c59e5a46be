"""What each format holds, read without our code and compared with a plain Gymnasium loop."""

import json
import struct

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.spaces import make_box
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.export.publish import ExportTarget
from rollbeam.io.export.writer import ExportOptions
from tests.io.export import cases
from tests.io.export.cases import ENVS, FORMATS, as_batch, assert_same, joined, play, rows_of
from tests.support.datasets import episodes, location, write


@pytest.fixture(scope="module", params=ENVS)
def played(request, tmp_path_factory):
    env = ENVS[request.param]()
    truth = play(env, 4)
    dataset = cases.write_in_pieces(tmp_path_factory.mktemp("played") / "dataset", as_batch(truth, env))
    return env, truth, dataset


def flat(truth):
    return {
        "obs": joined(rows_of(each["observations"], slice(-1)) for each in truth),
        "new_obs": joined(rows_of(each["observations"], slice(1, None)) for each in truth),
        "actions": joined(each["actions"] for each in truth),
        "rewards": joined(each["rewards"] for each in truth),
        "terminateds": joined(each["terminations"] for each in truth),
        "truncateds": joined(each["truncations"] for each in truth),
        "t": joined(np.arange(len(each["rewards"])) for each in truth),
    }


def on_module_scale(actions):
    """Of these environments' Boxes, only `push`, from 0.5 to 2, is not from -1 to 1."""
    if not isinstance(actions, dict):
        return actions
    return actions | {"push": ((actions["push"].astype(float) - 1.25) / 0.75).astype(np.float32)}


def test_minari(export, played):
    _, truth, dataset = played
    result, path = export(dataset, "minari")
    assert_same(cases.read_minari(path), truth)
    metadata = json.loads((path / "data" / "metadata.json").read_text())
    steps = sum(len(each["rewards"]) for each in truth)
    assert (metadata["total_episodes"], metadata["total_steps"], metadata["jpeg_encoding"]) == (
        4,
        steps,
        False,
    )
    assert (result.json["episodes"], result.json["steps"], result.json["warnings"]) == (4, steps, [])
    assert result.json["bytes"] == sum(file.stat().st_size for file in cases.data_files(path))


def test_d4rl(export, played):
    env, truth, dataset = played
    result, path = export(dataset, "d4rl", name="one.hdf5")
    if isinstance(env.observation_space, gym.spaces.Dict):
        assert result.status == 2 and "Export to minari" in result.err and not path.exists()
        return
    names = {
        "observations": "obs",
        "next_observations": "new_obs",
        "actions": "actions",
        "rewards": "rewards",
    }
    names |= {"terminals": "terminateds", "timeouts": "truncateds"}
    assert_same(cases.read_d4rl(path), {theirs: flat(truth)[ours] for theirs, ours in names.items()})


def test_jsonl(export, played):
    _, truth, dataset = played
    rows = cases.read_jsonl(export(dataset, "jsonl")[1])
    ids = [f"e{number}" for number, each in enumerate(truth) for _ in each["rewards"]]
    assert [row.pop("eps_id") for row in rows] == ids
    for number, row in enumerate(rows):
        assert_same(row, rows_of(flat(truth), number), dtypes=False)


def test_rllib_episodes(export, played):
    _, truth, dataset = played
    result, path = export(dataset, "rllib-episodes")
    reading = result.json["rllib"]["offline_data"]
    assert 200 < reading.pop("input_read_batch_size") * result.json["steps"] / len(truth) <= 256
    assert reading == {"input_": [str(path)], "input_read_episodes": True}
    for state, each in zip(cases.read_rllib_episodes(path), truth, strict=True):
        assert_same(state["observations"]["data"], each["observations"])
        assert_same(state["actions"]["data"], on_module_scale(each["actions"]))
        assert_same(state["rewards"]["data"], each["rewards"])
        assert state["is_terminated"] == each["terminations"][-1]
        assert state["is_truncated"] == each["truncations"][-1]
        assert state["t"] == len(each["rewards"]) == len(state["infos"]["data"]) - 1


@pytest.mark.parametrize("options", [(), ("--pack", "obs")])
def test_rllib_rows(export, played, options):
    env, truth, dataset = played
    result, path = export(dataset, "rllib-rows", *options)
    packed = result.json["rllib"]["offline_data"]["input_compress_columns"]
    nested = isinstance(env.observation_space, gym.spaces.Dict)
    assert packed == (["obs", "new_obs", "actions"] if nested else ["obs", "new_obs"] if options else [])
    table, expected = pq.read_table(path), flat(truth)
    expected["actions"] = on_module_scale(expected["actions"])
    for name, values in expected.items():
        if name in packed:
            cells = [cases.unpacked(cell) for cell in table[name].to_pylist()]
            assert_same(cells, [rows_of(values, row) for row in range(len(table))])
        else:
            assert (
                table[name].to_pylist()
                == (values.reshape(len(table), -1) if values.ndim > 1 else values).tolist()
            )
    if env.observation_space.shape == (32, 32, 3) and not options:
        assert table.field("obs").metadata[b"ARROW:extension:metadata"] == b"[32, 32, 3]"


def export_directly(folder, batches, to, **limits):
    write(folder / "source", batches)
    options = ExportOptions(to, location(folder / "export"), WriteOptions.create(**limits))
    source = location(folder / "source")
    ExportTarget(options).publish(cases.build(source, options))
    return folder / "export"


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.floats(), st.floats(width=32), st.integers(-(2**63), 2**63 - 1), st.text()), min_size=1
    )
)
def test_jsonl_keeps_every_bit(tmp_path_factory, steps):
    steps = [*steps, (-0.0, 3.0, 0, '"\\\n\u2028'), (1e22, float(np.float32(0.1)), 1, "")]
    doubles, singles, integers, texts = zip(*steps, strict=True)
    extras = {
        "single": np.array(singles, np.float32),
        "whole": np.array(integers),
        'a "key"': pa.array(texts),
    }
    batch = episodes([len(steps)], rewards=np.array(doubles), extras=extras)
    rows = cases.read_jsonl(export_directly(tmp_path_factory.mktemp("bits"), [batch], "jsonl"))

    def bits(number):
        assert type(number) is float
        return "nan" if number != number else struct.pack("d", number)

    found = [(bits(row["rewards"]), bits(row["single"]), row["whole"], row['a "key"']) for row in rows]
    assert found == [(bits(double), bits(single), whole, text) for double, single, whole, text in steps]


@settings(max_examples=12)
@given(
    to=st.sampled_from(["rllib-rows", "rllib-episodes", "jsonl"]),
    lengths=st.lists(st.integers(1, 30), min_size=20, max_size=40),
    most_rows=st.none() | st.integers(5, 200),
    most_bytes=st.integers(6000, 30_000),
)
def test_files_keep_to_their_limits(tmp_path_factory, to, lengths, most_rows, most_bytes):
    rewards = np.random.default_rng(0).normal(size=sum(lengths))
    batch = episodes(lengths, rewards=rewards, extras={"noise": np.outer(rewards, rewards[:8])})
    limits = {"max_rows_per_file": most_rows, "max_file_size": most_bytes}
    path = export_directly(tmp_path_factory.mktemp("limits"), [batch], to, **limits)
    assert cases.rewards_in(path, to) == rewards.tolist()
    sizes = []
    for file in cases.data_files(path):
        rows = file.read_text().count("\n") if to == "jsonl" else pq.read_metadata(file).num_rows
        assert 0 < rows <= (most_rows or rows)
        sizes.append(file.stat().st_size)
    assert max(sizes) <= most_bytes
    assert most_rows or min(sizes[:-1], default=most_bytes) > most_bytes / 4


@pytest.mark.parametrize("to", FORMATS)
def test_open_and_headless_episodes_are_kept_or_counted(export, to):
    batches = [episodes([3]), episodes([2], "open", Ending.OPEN), episodes([4], "headless", first_t=[5])]
    result, path = export(batches, to)
    if to in ("rllib-rows", "jsonl"):
        assert (result.json["episodes"], result.json["steps"], result.json["left_out"]) == (3, 9, 0)
        assert sorted(cases.rewards_in(path, to)) == [0, 0, 0, 1, 1, 1, 2, 2, 3]
    else:
        assert (result.json["episodes"], result.json["steps"], result.json["left_out"]) == (1, 3, 2)
        assert cases.rewards_in(path, to) == [0, 1, 2] and "2 of the episodes (6 steps)" in result.err
        nothing, path = export(batches[1:], to)
        assert nothing.status == 1 and "none of the episodes" in nothing.err and not path.exists()


@pytest.fixture
def small_batches(monkeypatch):
    """Episodes of a few dozen steps then reach the formats in pieces, as long ones do."""
    monkeypatch.setattr("rollbeam.episodes.gather.BATCH_BYTES", 300)


@pytest.mark.parametrize("to", ["minari", "rllib-episodes"])
@pytest.mark.parametrize("row", [1, 39, 44, 58, 78])
def test_an_episode_with_a_break_is_left_out(export, small_batches, tmp_path, to, row):
    new_obs = np.array(episodes([40, 40, 40]).new_obs)
    new_obs[row] += 0.5
    batch = episodes([40, 40, 40], new_obs=new_obs, rewards=np.arange(120.0))
    result, path = export(cases.write_in_pieces(tmp_path / "pieces", batch, 15), to)
    kept = [step for step in range(120) if row == 39 or step // 40 != row // 40]  # 39 is a final observation.
    assert cases.rewards_in(path, to) == kept
    assert (result.json["steps"], result.json["reward_sum"]) == (len(kept), sum(kept))
    assert (result.json["episodes"], result.json["left_out"]) == ((3, 0) if row == 39 else (2, 1))
    assert ("differs from the following obs" in result.err) == (row != 39)


def test_long_episodes_get_their_next_observations_across_pieces(export, small_batches, tmp_path):
    whole = episodes([50, 45])
    sparse = episodes([50, 45], missing={"new_obs": ~np.isin(np.arange(95), [49, 94])})
    dataset = cases.write_in_pieces(tmp_path / "pieces", sparse, 10)
    assert_same(cases.read_d4rl(export(dataset, "d4rl")[1])["next_observations"], whole.new_obs)
    found = [each["observations"] for each in cases.read_minari(export(dataset, "minari")[1])]
    assert_same(found, [np.float32([[i, t] for t in range(steps + 1)]) for i, steps in enumerate([50, 45])])


@pytest.mark.parametrize(
    ("changes", "refused_by", "words"),
    [
        ({"ending": Ending.UNKNOWN}, FORMATS[:4], "--done-means"),
        ({"rewards": None}, FORMATS[1:4], "unknown rewards"),
        ({"new_obs": None}, FORMATS[1:3], "no final observation"),
        ({"missing": {"actions": np.arange(5) == 3}}, FORMATS[:4], "episode e1: it has unknown actions"),
    ],
)
@pytest.mark.parametrize("to", FORMATS)
def test_nothing_is_invented(export, to, changes, refused_by, words):
    result, path = export([episodes([2, 3], **changes)], to)
    if to in refused_by:
        assert result.status == 1 and words in result.err and not path.exists()
    elif to == "d4rl":
        assert "next_observations" not in cases.read_d4rl(path) and "next_observations" in result.err
    else:
        rows = cases.read_jsonl(path) if to == "jsonl" else pq.read_table(path).to_pylist()
        column = {"ending": "terminateds", "missing": "actions"}.get(key := next(iter(changes)), key)
        assert rows[3 if key == "missing" else 4][column] is None
        if to == "rllib-rows":
            assert ("ignore_final_observation" in result.json["rllib"]["offline_data"]) == (key == "new_obs")


def test_done_means_settles_unknown_endings(export):
    _, path = export([episodes([2], ending=Ending.UNKNOWN)], "d4rl", "--done-means", "truncated")
    assert_same(
        [cases.read_d4rl(path)[name] for name in ("terminals", "timeouts")],
        [np.zeros(2, bool), np.arange(2) == 1],
    )


def test_d4rl_never_sets_both_flags(export):
    result, path = export([episodes([1], ending=Ending.BOTH)], "d4rl")
    assert cases.read_d4rl(path)["terminals"].all() and not cases.read_d4rl(path)["timeouts"].any()
    assert "terminal only" in result.err and result.json["truncated"] == 0


def test_other_columns_are_kept_or_named(export):
    infos = [{"a": np.arange(2), 7: "seven"}, {"big": 2**70, "objects": np.array([None, 1])}]
    extras = {
        "action_logp": np.array([-1.0, -2.0]),
        "state_out": {"h": np.ones((2, 1, 3), np.float32)},
        "infos": pa.array(map(encode_info, infos)),
        "gappy": pa.array([1, None]),
        "when": pa.array([0, 1], pa.timestamp("ms")),
    }
    batches = [episodes([2], extras=extras)]
    found = {to: export(batches, to, "--tag", "run=a") for to in FORMATS}
    for to in FORMATS[:4]:
        assert "gappy (unknown on some steps), when (timestamp[ms])" in found[to][0].err
    kept = {"state_out": extras["state_out"], "run": np.array(["a", "a"])}
    in_hdf5 = kept | {"json": np.array(extras["infos"].to_pylist())}
    logp = extras["action_logp"]
    assert_same(cases.read_d4rl(found["d4rl"][1])["infos"], in_hdf5 | {"action_log_probs": logp})
    assert_same(cases.read_minari(found["minari"][1])[0]["infos"], in_hdf5 | {"action_logp": logp})
    (state,) = cases.read_rllib_episodes(found["rllib-episodes"][1])
    outputs = {name: buffer["data"] for name, buffer in state["extra_model_outputs"].items()}
    assert_same(outputs, kept | {"action_logp": logp})
    assert state["infos"]["data"][1]["7"] == "seven" and state["infos"]["data"][1]["a"].tolist() == [0, 1]
    assert state["infos"]["data"][2] == {"big": str(2**70), "objects": [None, 1]}
    last = cases.read_jsonl(found["jsonl"][1])[1]
    assert (last["gappy"], last["when"], last["infos"]["big"]) == (None, "1970-01-01 00:00:00.001", 2**70)


def test_names_and_text_that_hdf5_cannot_hold_are_refused(export):
    values = {"a/b": np.zeros(2)}
    result, _ = export([episodes([2], obs=values, new_obs=values)], "minari")
    assert result.status == 2 and "'a/b'" in result.err
    result, path = export([episodes([2], extras={"note": pa.array(["", "a\0b"])})], "minari")
    assert result.status == 1 and "NUL" in result.err and not path.exists()


def test_an_episode_past_the_cell_limit_is_refused(export, monkeypatch):
    monkeypatch.setattr("rollbeam.io.formats.rllib.writers.MAX_EPISODE_BYTES", 2000)
    result, path = export([episodes([5, 500])], "rllib-episodes")
    assert result.status == 1 and "episode e1: it takes more than 2,000 bytes" in result.err
    assert not path.exists()


ACTIONS = np.array([[0.0, -1.0], [4.0, 0.0], [10.0, 0.5]])
BOUNDS = {"actions": make_box("float64", (2,), [0, -1], [10, 0.5])}
LOGP = stats.norm(3, 2).logpdf(ACTIONS).sum(axis=1)


def rllib_columns(export, to, **changes):
    extras = {"action_logp": LOGP, "action_dist_inputs": np.ones((3, 4))} | changes.pop("extras", {})
    result, path = export([episodes([3], actions=ACTIONS, extras=extras, **changes)], to)
    if to == "rllib-rows":
        return result.json, pq.read_table(path).to_pydict()
    (state,) = cases.read_rllib_episodes(path)
    buffers = {"actions": state["actions"], **state["extra_model_outputs"]}
    return result.json, {name: buffer["data"].tolist() for name, buffer in buffers.items()}


@pytest.mark.parametrize("to", FORMATS[:2])
class TestActionScale:
    def test_recorded_actions_and_their_density_move_to_the_unit_box(self, export, to):
        summary, columns = rllib_columns(export, to, spaces=BOUNDS)
        np.testing.assert_allclose(columns["actions"], [[-1, -1], [-0.2, 1 / 3], [1, 1]])
        moved = stats.norm([-2 / 5, 3.25 / 0.75], [2 / 5, 2 / 0.75])
        np.testing.assert_allclose(columns["action_logp"], moved.logpdf(columns["actions"]).sum(axis=1))
        assert "action_dist_inputs" not in columns and "action_dist_inputs" in summary["warnings"][0]
        assert summary["rllib"]["environment"] == {"normalize_actions": True}

    def test_the_density_of_a_raw_sample_is_renamed(self, export, to):
        summary, columns = rllib_columns(export, to, spaces=BOUNDS, extras={"raw_actions": ACTIONS * 2})
        assert "action_logp" not in columns and columns["raw_action_logp"] == LOGP.tolist()
        assert (
            columns["raw_actions"] == (ACTIONS * 2).tolist() and "raw_action_logp" in summary["warnings"][0]
        )

    def test_imported_samples_are_not_scaled_twice(self, export, to):
        summary, columns = rllib_columns(export, to, spaces=BOUNDS, actions_as_logged=True)
        assert (columns["actions"], columns["action_logp"]) == (ACTIONS.tolist(), LOGP.tolist())
        assert summary["rllib"]["environment"] == {} and "as they were logged" in summary["warnings"][0]

    def test_undeclared_bounds_turn_normalising_off(self, export, to):
        summary, columns = rllib_columns(export, to)
        assert (columns["actions"], columns["action_logp"]) == (ACTIONS.tolist(), LOGP.tolist())
        assert summary["rllib"]["environment"] == {"normalize_actions": False, "clip_actions": True}


def record_live(path, env_id, **env_kwargs):
    with rb.RecordEpisodes(gym.make(env_id, **env_kwargs), path) as env:
        env.reset(seed=0)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


@pytest.mark.parametrize("other", ["record", "live", "copied", "earlier"])
def test_a_dataset_of_mixed_scales_is_refused(cli, export, tmp_path, other):
    mixed, actions = tmp_path / "mixed", np.zeros((2, 1), np.float32)
    if other == "record":
        cli("record", "Pendulum-v1", mixed, "--episodes", 1)
    elif other == "earlier":
        write(mixed, [episodes([2], "other", width=3, actions=actions)])
    write(mixed, [episodes([2], width=3, actions=actions, actions_as_logged=True)])
    if other in ("live", "copied"):
        record_live(mixed, "Pendulum-v1", max_episode_steps=2)
    if other == "copied":
        assert cli("convert", mixed, tmp_path / "copy").status == 0
        mixed = tmp_path / "copy"
    result, _ = export(mixed, "rllib-rows")
    assert result.status == 1 and "mixes actions" in result.err


@pytest.mark.parametrize(("later", "refused"), [("jsonl", True), ("rllib-episodes", False)])
def test_rows_converted_in_after_rllibs_are_told_apart_by_their_format(cli, export, tmp_path, later, refused):
    mixed, actions = tmp_path / "mixed", np.zeros((2, 1), np.float32)
    for to in ("rllib-rows", later):
        _, logs = export([episodes([2], to, actions=actions)], to)
        assert cli("convert", logs, mixed).status == 0
    result, _ = export(mixed, "rllib-rows")
    assert (result.status, "mixes actions" in result.err) == (int(refused), refused)


def test_minari_names_the_environment_only_if_its_arguments_are_known(cli, export, tmp_path):
    cli("record", "FrozenLake-v1", tmp_path / "plain", "--episodes", 1)
    record_live(tmp_path / "live", "FrozenLake-v1", is_slippery=False)
    plain, live = (
        json.loads((export(tmp_path / name, "minari")[1] / "data" / "metadata.json").read_text())
        for name in ("plain", "live")
    )
    assert json.loads(plain["env_spec"])["id"] == "FrozenLake-v1"
    assert "env_spec" not in live
