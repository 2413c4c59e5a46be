import gzip
import json
import os
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats.rllib import json_records, sample_batches
from rollbeam.io.sources.contract import CutShort, ReadOptions
from rollbeam.io.sources.discovery import list_source
from rollbeam.io.storage.location import Location
from tests.support.rllib_files import assert_recording, mutated, pack
from tests.support.sources import read_source

BIG = 2**60 + 1


def batch(eps_id, start, stop, ends=False, /, packed=False, without=(), **columns):
    """Step t sees [t, 0.5] and earns t."""
    steps = range(start, stop)
    seen = np.float32([[t, 0.5] for t in range(start, stop + 1)])
    store = pack if packed else np.ndarray.tolist
    document = {
        "type": "SampleBatch",
        "eps_id": [eps_id] * len(steps),
        "t": list(steps),
        "obs": store(seen[:-1]),
        "new_obs": store(seen[1:]),
        "actions": [t % 2 for t in steps],
        "rewards": [float(t) for t in steps],
        "terminateds": [ends and t == stop - 1 for t in steps],
        "action_prob": [0.25] * len(steps),
    }
    return {name: cell for name, cell in (document | columns).items() if name not in without}


def agents(**policies):
    batches = {
        policy: {"agent_index": [index] * len(own["actions"])} | {k: v for k, v in own.items() if k != "type"}
        for index, (policy, own) in enumerate(policies.items())
    }
    return {"type": "MultiAgentBatch", "count": 1, "policy_batches": batches}


def text_of(*lines):
    return "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines).encode()


def write(folder, number, *lines):
    folder.mkdir(exist_ok=True)
    path = folder / f"output-2026-01-01_00-00-00_worker-1_{number}.json"
    path.write_bytes(text_of(*lines))
    return path


def steps_of(episodes):
    """By id, the step numbers, which every batch above also gives as rewards and observations."""
    found = {}
    for episode in episodes:
        assert episode.t.tolist() == episode.rewards.tolist() == episode.obs[:, 0].tolist()
        found.setdefault(episode.ids[0], []).extend(episode.t.tolist())
    return found


@pytest.mark.parametrize("name", ["cartpole", "samplebatch_plain"])
def test_recordings_read_as_expected(samples, name):
    source = samples / "rllib-recorded" / f"legacy_json_{name}"
    read = read_source(source)
    assert_recording(read.episodes, json.loads((source / "expected.json").read_text()))
    assert not read.notes.warnings and "agent_id" not in read.rows.schema.names


@pytest.mark.parametrize("name", ["cartpole-small", "cartpole-v1-rows", "pendulum-large", "pendulum-small"])
def test_old_files_with_only_dones(samples, name):
    expected = json.loads((samples / "rllib-json" / name / "expected.json").read_text())
    read = read_source(samples / "rllib-json" / name)
    assert (read.format, read.notes.warnings) == ("rllib-json", [])
    assert sorted(episode.num_steps for episode in read.episodes) == sorted(expected["episode_lengths"])
    assert sum(episode.rewards.sum() for episode in read.episodes) == pytest.approx(expected["reward_sum"])
    assert sum(episode.endings[0] == Ending.UNKNOWN for episode in read.episodes) == expected["dones"]
    assert read.rows["action_logp"].null_count == 0


def save(path, lines):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(lines), path, row_group_size=2)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("../part-10.json", text_of(*lines[2:]))
            archive.writestr("../part-9.json", text_of(*lines[:2]))
            archive.writestr("__MACOSX/._part-9.json", b"\0")
    elif path.suffix == ".jsonl":
        path.write_bytes(b"\xef\xbb\xbf" + text_of(*lines).replace(b"\n", b"\r\n\r\n").strip())
    else:
        path.write_bytes(gzip.compress(text_of(*lines)) if path.suffix == ".gz" else text_of(*lines))


@pytest.mark.parametrize("without", [(), ("t",)])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.json.gz", "a.zip", "a.parquet"])
def test_episodes_span_lines_and_tasks_in_every_container(tmp_path, monkeypatch, name, without):
    monkeypatch.setattr(json_records, "_BLOCK_BYTES", 900)
    monkeypatch.setattr(sample_batches, "_TASK_BYTES", 300)
    pieces = [(BIG, 0, 3), (BIG + 1, 0, 2), (BIG, 3, 6), (BIG + 1, 2, 3, True), (BIG, 6, 7)]
    (tmp_path / "in").mkdir()
    save(tmp_path / "in" / name, [batch(*piece, packed=True, without=without) for piece in pieces])
    (tmp_path / "in" / "about.json").write_text(json.dumps({"env": "CartPole-v1", "steps": [1]}, indent=1))
    read = read_source(tmp_path / "in")
    assert steps_of(read.episodes) == {str(BIG): list(range(7)), str(BIG + 1): [0, 1, 2]}
    assert (read.format, read.notes.warnings) == ("rllib-json", [])
    assert (read.tasks > 1) == (name != "a.json.gz") and os.listdir(tmp_path) == ["in"]
    assert read.rows["action_logp"].to_pylist() == [np.log(0.25)] * 10
    assert read.episodes[0].obs.dtype == np.float32


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_each_agent_has_its_own_episode(tmp_path, name):
    lines = [agents(red=batch(7, 0, 2), blue=batch(7, 0, 1, True)), agents(red=batch(7, 2, 4, True))]
    save(tmp_path / name, lines)
    read = read_source(tmp_path)
    assert steps_of(read.episodes) == {"7/0": [0, 1, 2, 3], "7/1": [0]}
    labels = {
        tuple(row.values()) for row in read.rows.select(["eps_id", "agent_id", "module_id"]).to_pylist()
    }
    assert labels == {("7/0", "0", "red"), ("7/1", "1", "blue")}


def test_policies_with_different_spaces_are_refused(tmp_path):
    wide = batch(7, 0, 1, obs=[[1.0, 2, 3]], new_obs=[[1.0, 2, 3]])
    write(tmp_path, 0, agents(red=batch(7, 0, 2), blue=wide))
    with pytest.raises(DataError, match=r"line 1, policy 'blue': obs is float64\[3\], but .*policy 'red'"):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    assert steps_of(read.episodes) == {"7/0": [0, 1]} and len(read.notes.skipped) == 1


@pytest.mark.parametrize("logged", [[0, 0, 0, 0], [-1, 0, 1, 2], [1, 2, 3, 4], [0, 1, 0, 1], [None] * 4])
def test_a_doubtful_t_gives_way_to_order(tmp_path, logged):
    write(tmp_path, 0, batch(1, 0, 2, t=logged[:2]), batch(1, 2, 4, True, t=logged[2:]))
    assert steps_of(read_source(tmp_path).episodes) == {"1": [0, 1, 2, 3]}


def test_agents_that_take_turns_are_numbered_by_order(tmp_path):
    write(tmp_path, 0, agents(red=batch(1, 0, 3, t=[0, 2, 4]), blue=batch(1, 0, 1, t=[1])))
    assert steps_of(read_source(tmp_path).episodes) == {"1/0": [0, 1, 2], "1/1": [0]}


def test_a_sound_t_survives_disorder_repeats_and_loss(tmp_path):
    write(tmp_path, 0, batch(1, 6, 8, True), batch(1, 0, 3), batch(1, 0, 3))
    read = read_source(tmp_path)
    assert steps_of(read.episodes) == {"1": [0, 1, 2, 6, 7]} and read.notes.counts["repeats_dropped"] == 3
    assert "steps 3 to 5 of episode 1" in read.notes.warnings[0]


def test_a_finished_agent_that_is_logged_again_is_dropped(samples):
    source = samples / "rllib-recorded" / "legacy_json_multiagent"
    read, expected = read_source(source), json.loads((source / "expected.json").read_text())
    assert read.rows.num_rows == expected["num_distinct_steps"] and "agent_id" in read.rows.schema.names
    assert (read.notes.counts["repeats_dropped"], read.notes.warnings) == (20, [])
    assert all(np.array_equal(episode.obs[1:], episode.new_obs[:-1]) for episode in read.episodes)
    # The sample's own sums count both copies, so they hold for the other episodes.
    once = [each for each in read.episodes if each.num_steps == expected["episodes"][each.ids[0]]["length"]]
    assert len(once) == len(expected["episodes"]) - 1
    assert_recording(once, {"episodes": {each.ids[0]: expected["episodes"][each.ids[0]] for each in once}})


def test_steps_that_come_again_in_a_grown_or_compressed_file_land_once(cli, tmp_path):
    def convert():
        return cli("convert", tmp_path / "logs", tmp_path / "data", "--json")

    path = write(tmp_path / "logs", 0, batch(1, 0, 3))
    convert()
    write(tmp_path / "logs", 0, batch(1, 0, 3), batch(1, 2, 5))
    assert convert().json["steps"] == 2
    path.with_suffix(".json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert convert().json["steps"] == 0
    write(tmp_path / "logs", 1, batch(1, 5, 7), batch(1, 3, 5) | {"rewards": [0, 0]})
    assert "_1.json, line 2: episode 1 repeats step 3 with other values" in convert().err
    assert steps_of(rb.open_dataset(tmp_path / "data").episodes()) == {"1": [0, 1, 2, 3, 4]}


def test_lines_of_one_step_may_interleave(tmp_path):
    lines = [
        {"eps_id": eps_id, "obs": pack(np.float32([t])), "actions": 0, "rewards": t, "dones": t == 2}
        | {"new_obs": None if t == 2 else pack(np.float32([t + 1]))}
        for t in range(3)
        for eps_id in "ab"
    ]
    save(tmp_path / "a.json", lines)
    read = read_source(tmp_path)
    assert steps_of(read.episodes) == {"a": [0, 1, 2], "b": [0, 1, 2]}
    assert read.rows["new_obs"].to_pylist() == [[1], [2], None] * 2


def test_ids_may_be_absent_or_local_to_a_file(tmp_path):
    for folder, without in (("none", ("eps_id", "t")), ("local", ())):
        for number, length in enumerate([3, 4]):
            write(
                tmp_path / folder,
                number,
                *(batch(0, *at, without=without) for at in [(0, 2), (2, length, True)]),
            )
    with pytest.raises(DataError, match=r"_1\.json, line 1: episode 0 goes on .* --id-scope file"):
        write(tmp_path / "clash", 0, batch(0, 0, 2, True))
        write(tmp_path / "clash", 1, batch(0, 0, 3, True))
        read_source(tmp_path / "clash")
    for read in (read_source(tmp_path / "none"), read_source(tmp_path / "local", id_scope="file")):
        assert list(steps_of(read.episodes).values()) == [[0, 1, 2], [0, 1, 2, 3]]


def test_columns_that_are_nested_ragged_or_per_sequence(tmp_path):
    extras = {
        "seq_lens": [1, 2],
        "state_in_0": [[0.0], [0.0]],
        "state_out_0": [[1.0], [2.0], [3.0]],
        "actions": [[0, 1, 0], [[0.5], [1.5], [2.5]]],
        "parts": {"x": [1, 2, 3]},
        "ragged": [[1], [], [1, 2]],
        "infos": [{"x": float("inf")}, {}, {"y": "z"}],
    }
    write(tmp_path, 0, batch(1, 0, 3, **extras))
    rows = read_source(tmp_path).rows
    assert not {"seq_lens", "state_in_0"} & set(rows.schema.names)
    assert rows.select(["state_out_0", "actions", "parts", "ragged", "infos"]).to_pylist()[0] == {
        "state_out_0": [1.0],
        "actions": {"0": 0, "1": [0.5]},
        "parts": {"x": 1},
        "ragged": "[1]",
        "infos": '{"x":{"$float":"inf"}}',
    }


def test_scheduled_runs_go_on_counting_and_take_the_datasets_types(cli, tmp_path, monkeypatch):
    source, out, no_t = tmp_path / "in", tmp_path / "out", {"without": ("t",)}
    write(source, 0, batch(1, 0, 2, packed=True, x=[0.5, 1.5], **no_t))
    (source / "about.json").write_text("{}")
    assert cli("convert", source, out).status == 0
    whole = {"obs": [[2, 1]], "new_obs": [[3, 1]], "x": [2]}
    write(source, 1, batch(1, 2, 3, **whole, **no_t), batch(1, 3, 4, True, x=[None], **no_t))
    assert cli("convert", source, out, "--json").json["steps"] == 2
    monkeypatch.setattr(sample_batches, "starts", None)
    assert cli("convert", source, out, "--json").json["already_done"]
    monkeypatch.undo()
    (scheduled,), (at_once,) = rb.open_dataset(out).episodes(), read_source(source).episodes
    assert steps_of([scheduled]) == steps_of([at_once]) == {"1": [0, 1, 2, 3]}
    assert scheduled.obs.dtype == np.float32 and np.array_equal(scheduled.obs, at_once.obs)
    assert scheduled.column("x").tolist() == at_once.column("x").tolist() == [0.5, 1.5, 2, None]


@pytest.mark.parametrize(
    "document",
    [
        {"eps_id": "a", "t": 0, "obs": [0.5], "actions": 1, "rewards": 1.0, "terminateds": True},
        {"episode": 1, "state": [0.5], "action": 1, "type": "click"},
        {"format": "rllib_json", "episodes": {}},
        [1, 2],
    ],
)
def test_other_json_is_not_claimed(tmp_path, document):
    save(tmp_path / "a.json", [document] * 2)
    assert not sample_batches.RllibJson(ReadOptions()).recognises(list_source(Location.of(tmp_path)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"type": "SampleBatch", "obs": [', "not JSON"),
        ("[" * 100_000, "nested deeper"),
        ({"result": 1}, "neither a SampleBatch"),
        (batch(1, 2, 4, actions=[0]), "1 values for 2 steps"),
        (batch(1, 2, 4, obs=[[1.0], [1.0, 2.0]]), "differ in kind or shape"),
        (batch(1, 2, 4, obs=pack(np.array([{}, {}]))), "never loaded"),
        (batch(1, 2, 4, rewards=["a", "b"]), "not one number"),
        (batch(1, 2, 4, action_prob=[-1, 1]), "below zero"),
        (batch(1e18, 2, 4), "rounded"),
        (batch(1, 2, 4, many=[[0] * 3000] * 2), "more values than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_line_is_named_or_costs_only_itself(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(json_records, "MAX_LINE_VALUES", 5000 if "limit" in cause else 10**6)
    path = write(tmp_path, 0, batch(1, 0, 2), line, batch(1, 4, 6, True))
    with pytest.raises(DataError, match=f"{path}, line 2: .*{cause}"):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    assert steps_of(read.episodes) == {"1": [0, 1, 4, 5]} and len(read.notes.skipped) == 1


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.zip"])
def test_a_truncated_file_is_cut_short(tmp_path, name):
    save(tmp_path / name, [batch(1, t, t + 2) for t in (0, 2, 4)])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(CutShort, match=name):
        read_source(tmp_path, format="rllib-json")
    if name == "a.json":
        os.utime(tmp_path / name, (1, 1))
        assert steps_of(read_source(tmp_path, on_error="skip").episodes) == {"1": [0, 1, 2, 3]}


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.zip"])
def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch, name):
    save(tmp_path / name, [" " * (2 << 20)] * 3)
    monkeypatch.setattr(limits, "MAX_CELL_BYTES" if name == "a.json" else "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(DataError, match=f"{name}.* the limit"):
        read_source(tmp_path, format="rllib-json")


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.zip", "a.parquet"])
def test_mutated_files_give_rows_or_a_clear_error(tmp_path, name):
    generator, path, outcomes = random.Random(0), tmp_path / name, set()
    infos = {"infos": [{"x": 1}, {"x": 2}]}
    save(path, [agents(a=batch(1, t, t + 2, packed=True, **infos), b=batch(1, t, t + 2)) for t in (0, 2, 4)])
    content = path.read_bytes()
    for _ in range(200 if name == "a.json" else 60):
        path.write_bytes(mutated(content, generator))
        try:
            outcomes.add(bool(read_source(tmp_path, format="rllib-json").episodes))
        except DataError as error:
            assert name in str(error)
            outcomes.add("error")
    assert {True, "error"} <= outcomes
