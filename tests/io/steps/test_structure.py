"""Loggers' habits, each against the episodes that the logger played."""

import csv
import json
import math

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError
from rollbeam.io.formats import text
from rollbeam.io.formats.tables import survey
from tests.support.layouts import played, stored, transitions, warned
from tests.support.sources import read_source


def saved(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    elif path.suffix == ".parquet":
        pd.DataFrame(records).to_parquet(path, row_group_size=7)
    else:
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for each in records for key in each)))
            writer.writeheader()
            writer.writerows(records)
    return path


def log(episodes, habit, keys):
    """The rows that a logger with this habit writes, with these of `episode` and `step`."""
    records = []
    for number, each in enumerate(episodes):
        seen, length = each["obs"], len(each["actions"])
        steps = [
            {"action": action, "reward": reward, "done": t == length - 1}
            for t, (action, reward) in enumerate(zip(each["actions"], each["rewards"], strict=True))
        ]
        blank = {"action": None, "reward": None, "done": False}
        own = {
            "reset": [blank, *steps],
            "final": [*steps, blank],
            "filler": [*steps, {"action": 0, "reward": 0.0, "done": False}],
            "plain": steps,
        }[habit]
        for t, step in enumerate(own):
            record = {"obs": seen[t], **step}
            if habit == "filler":
                record["next_obs"] = [*seen, episodes[(number + 1) % len(episodes)]["obs"][0]][t + 1]
            records.append({key: {"episode": number, "step": t}[key] for key in keys} | record)
    return records


@pytest.fixture(params=[None, 150], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(text, "BLOCK_BYTES", request.param * 3)
        monkeypatch.setattr(survey, "TASK_BYTES", request.param * 6)


KEYS = [(), ("episode",), ("step",), ("episode", "step")]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
@pytest.mark.parametrize("keys", KEYS, ids="-".join)
@pytest.mark.parametrize("habit", ["reset", "final", "filler"])
def test_rows_that_are_no_steps_give_their_observation(tmp_path, blocks, habit, keys, name):
    episodes = played(len(keys), 12)
    read = read_source(saved(tmp_path / name, log(episodes, habit, keys)))
    assert stored(read) == transitions(episodes)
    assert [each.first_t[0] for each in read.episodes] == [0] * 12
    assert {each.endings[0] for each in read.episodes} == {Ending.UNKNOWN}


@pytest.mark.parametrize("habit", ["reset", "final"])
def test_such_rows_may_be_shuffled_and_repeated(tmp_path, habit):
    episodes = played(0, 12)
    records = log(episodes, habit, KEYS[3]) * 2
    np.random.default_rng(0).shuffle(records)
    assert sorted(stored(read_source(saved(tmp_path / "log.csv", records)))) == sorted(transitions(episodes))


@pytest.mark.parametrize("keys", KEYS, ids="-".join)
@pytest.mark.parametrize("habit", ["reset", "final", "filler", "interleaved"])
def test_a_growing_log_gives_the_same_steps(tmp_path, habit, keys):
    episodes = played(3, 8)
    records = interleaved(episodes, keys) if habit == "interleaved" else log(episodes, habit, keys)
    (tmp_path / "logs").mkdir()
    for stop in (len(records) // 2, len(records) // 2 + 3, len(records) - 4, len(records) - 1, len(records)):
        saved(tmp_path / "logs" / "log.csv", records[:stop])
        rb.convert(tmp_path / "logs", tmp_path / "out")
    found = read_source(tmp_path / "out")
    assert sorted([step[:3] for step in each] for each in stored(found)) == sorted(
        [step[:3] for step in each] for each in transitions(episodes)
    )
    assert all(each.whole.all() for each in found.episodes)


def test_a_reset_row_that_repeats_the_first_observation_shifts_nothing(tmp_path):
    episodes, records = played(0, 5), []
    for record in log(episodes, "plain", KEYS[3]):
        records += [record | {"action": None, "reward": None, "done": False}] * (record["step"] == 0) + [
            record
        ]
    assert stored(read_source(saved(tmp_path / "log.csv", records))) == transitions(episodes, finals=False)


@pytest.mark.parametrize("keys", KEYS, ids="-".join)
@pytest.mark.parametrize("damage", [{"reward": "x"}, {"obs": "x"}, {"action": None, "reward": None}])
@pytest.mark.parametrize("habit", ["reset", "final"])
def test_skipping_a_row_shifts_no_observation(tmp_path, habit, damage, keys):
    episodes = played(1, 6, shortest=5)
    records = log(episodes, habit, keys)
    records[2] |= damage
    if habit == "reset" and not keys and "action" in damage:  # Nothing tells this row from a reset's.
        records[2]["obs"] = None
    with pytest.raises(DataError, match="line 4"):
        read_source(saved(tmp_path / "log.csv", records))
    read = read_source(tmp_path / "log.csv", on_error="skip")
    truth = {step[2]: (t, step) for each in transitions(episodes) for t, step in enumerate(each)}
    rows = read.rows.to_pylist()
    assert len(rows) == len(truth) - 1
    for row in rows:
        t, (obs, action, _, new_obs) = truth[row["rewards"]]
        assert (row["t"], row["actions"]) == (t, action)
        assert row["obs"] in (obs, None) and row["new_obs"] in (new_obs, None)


@pytest.mark.parametrize("row", [0, 1])
def test_a_bad_number_in_an_observation_never_reaches_a_step(tmp_path, row):
    records = [
        {"obs_0": each["obs"][0], "obs_1": each.pop("obs")[1], **each}
        for each in log(played(0, 4, 3), "reset", ())
    ]
    records[row]["obs_1"] = "#REF!"
    with pytest.raises(DataError, match=f"line {row + 2}, column 'obs_1'"):
        read_source(saved(tmp_path / "log.csv", records))
    rows = read_source(tmp_path / "log.csv", on_error="skip").rows.to_pylist()
    assert [each["obs"] for each in rows if each["rewards"] == row + 1] == [None]


def test_one_empty_row_among_ordinary_episodes_is_damage(tmp_path):
    records = log(played(0, 6, shortest=3), "plain", KEYS[3])
    records[0] |= {"action": None, "reward": None}
    with pytest.raises(DataError, match=r"line 2.*gives no actions"):
        read_source(saved(tmp_path / "log.csv", records))


def interleaved(episodes, keys):
    streams = [[{"env_id": env} | each for each in log(episodes[env::3], "plain", keys)] for env in range(3)]
    return [stream[row] for row in range(max(map(len, streams))) for stream in streams if row < len(stream)]


@pytest.mark.parametrize("keys", KEYS, ids="-".join)
def test_sub_environments_keep_their_own_episodes(tmp_path, blocks, keys):
    episodes = played(2, 12)
    read = read_source(saved(tmp_path / "log.csv", interleaved(episodes, keys)))
    assert sorted(stored(read)) == sorted(transitions(episodes, finals=False))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_log_of_a_real_vector_environment(tmp_path, mode):
    env = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    (obs, _), records, chance = env.reset(seed=0), [], np.random.default_rng(0)
    for _ in range(150):
        actions = chance.integers(0, 2, 3)
        following, *outcome, _ = env.step(actions)
        names = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
        columns = [each.tolist() for each in (obs, actions, following, *outcome)]
        records += [
            {"env_id": n, **dict(zip(names, row, strict=True))}
            for n, row in enumerate(zip(*columns, strict=True))
        ]
        obs = following
    read = read_source(saved(tmp_path / "log.jsonl", records))
    if mode == "SameStep":
        assert warned(read, "autoreset=same-step")
        read = read_source(tmp_path / "log.jsonl", format_options={"autoreset": "same-step"})
    assert sum(each.endings[0] == Ending.OPEN for each in read.episodes) <= 3 < len(read.episodes) - 10
    assert len(read.rows) == sum(record["reward"] for record in records)
    replay = gym.make("CartPole-v1").unwrapped
    for row in read.rows.to_pylist():
        replay.reset(seed=0)
        replay.state = np.array(row["obs"])
        following, _, terminated, *_ = replay.step(row["actions"])
        assert terminated == row["terminateds"]
        is_lost = terminated and mode == "SameStep"
        assert row["new_obs"] is None if is_lost else row["new_obs"] == pytest.approx(following, abs=1e-5)


def test_real_first_steps_without_a_reward_are_kept(tmp_path):
    """Same-step autoreset in a task with sparse rewards looks much like filler rows."""
    episodes = played(0, 30, shortest=3)
    records = log(episodes, "plain", ())
    for record, following in zip(records, [*records[1:], records[0]], strict=True):
        record |= {"next_obs": following["obs"], "reward": float(record["done"])}
    read = read_source(saved(tmp_path / "log.csv", records))
    assert len(read.rows) == len(records) and warned(read, "autoreset=next-step")


def test_filler_rows_without_a_next_observation_need_the_option(tmp_path):
    episodes = played(0, 8)
    records = [{**each, "next_obs": None} for each in log(episodes, "filler", ())]
    path = saved(tmp_path / "log.csv", [{key: each[key] for key in list(each)[:-1]} for each in records])
    assert warned(read_source(path), "autoreset=next-step")
    assert stored(read_source(path, format_options={"autoreset": "next-step"})) == transitions(episodes)


@pytest.mark.parametrize("keys", [("episode",), ("episode", "step")], ids="-".join)
def test_episode_numbers_that_start_again(tmp_path, keys):
    episodes = played(0, 7, shortest=3)
    path = saved(tmp_path / "log.csv", log(episodes[:4], "plain", keys) + log(episodes[4:], "plain", keys))
    read = read_source(path)
    assert stored(read) == transitions(episodes, finals=False) and warned(read, "starts again")
    with pytest.raises(DataError, match="episode_counter=episode"):
        read_source(path, mapping={"eps_id": "episode"})


def test_numbers_that_go_back_to_a_checkpoint_name_an_option_that_works(tmp_path):
    episodes = played(0, 7)
    again = [each | {"episode": each["episode"] + 2} for each in log(episodes[4:], "plain", KEYS[3])]
    path = saved(tmp_path / "log.csv", log(episodes[:4], "plain", KEYS[3]) + again)
    with pytest.raises(DataError, match="--map episode_counter=episode"):
        read_source(path)
    assert stored(read_source(path, mapping={"episode_counter": "episode"})) == transitions(
        episodes, finals=False
    )


def test_numbers_that_start_again_after_a_conversion(tmp_path):
    episodes = played(0, 7)
    records = log(episodes[:4], "plain", KEYS[3])
    rb.convert(saved(tmp_path / "log.csv", records), tmp_path / "out")
    path = saved(tmp_path / "log.csv", records + log(episodes[4:], "plain", KEYS[3]))
    with pytest.raises(DataError, match="episode_counter"):
        rb.convert(path, tmp_path / "out")
    rb.convert(path, tmp_path / "out", mapping={"episode_counter": "episode"})
    assert stored(read_source(tmp_path / "out")) == transitions(episodes, finals=False)


def test_a_log_that_is_written_twice_has_not_started_again(tmp_path):
    episodes = played(0, 4, shortest=3)
    read = read_source(saved(tmp_path / "log.csv", log(episodes, "plain", KEYS[3]) * 2))
    assert stored(read) == transitions(episodes, finals=False)


def capped(keys):
    """A termination before the limit of 3, a timeout with no flag, a termination at the limit, a timeout."""
    episodes = [played(n, 1, shortest=length, longest=length)[0] for n, length in enumerate((2, 3, 3, 3))]
    records = log(episodes, "plain", keys)
    records[4]["done"] = records[-1]["done"] = False
    return records


@pytest.mark.parametrize("keys", KEYS, ids="-".join)
@pytest.mark.parametrize("done_means", [None, "terminated"])
def test_a_termination_at_the_limit_stays_one(tmp_path, keys, done_means):
    read = read_source(saved(tmp_path / "log.csv", capped(keys)), time_limit=3, done_means=done_means)
    assert [Ending(each.endings[0]).name for each in read.episodes] == ["TERMINATED", "TRUNCATED"] * 2


@pytest.mark.parametrize("keys", KEYS[1:], ids="-".join)
def test_timeouts_without_a_flag_are_pointed_out_and_never_terminations(tmp_path, keys):
    read = read_source(saved(tmp_path / "log.csv", capped(keys)), done_means="terminated")
    assert warned(read, "--time-limit 3")
    assert sorted(each.rewards[0] for each in read.episodes if each.endings[0] == Ending.TERMINATED) == [
        1,
        20_001,
    ]


def test_evaluate_names_the_time_limit_for_open_episodes(tmp_path):
    path = saved(tmp_path / "log.csv", [each | {"propensity": 0.5} for each in capped(KEYS[3])])
    (policy := tmp_path / "policy.json").write_text(json.dumps({"probs": [0.25] * 4}))
    assert "time_limit" in json.dumps(rb.evaluate(path, str(policy), estimators="is"))


def test_densities_may_pass_1_and_probabilities_may_not(tmp_path):
    records = [{"obs": 1, "action": 0.5, "reward": 1, "propensity": 2.5}]
    [row] = read_source(saved(tmp_path / "log.csv", records)).rows.to_pylist()
    assert row["action_logp"] == pytest.approx(math.log(2.5))
    for action in (1, 1.0):
        with pytest.raises(DataError, match="at most 1"):
            read_source(saved(tmp_path / "log.csv", [records[0] | {"action": action}]))


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
def test_lists_of_uneven_length_stay_numbers(tmp_path, name):
    cells = {"seen": [[1, 2], [], [3]], "boxes": [[[0.5], [1.5, 2.5]], [[1.0]], []]}
    if name != "log.csv":
        cells["user"] = [{"age": 3, "items": [1]}, {"age": 4, "items": [2, 3]}, {"age": 5, "items": []}]
    records = [{"obs": n, "action": 0, **{key: each[n] for key, each in cells.items()}} for n in range(3)]
    (tmp_path / "logs").mkdir()
    rb.convert(saved(tmp_path / "logs" / name, records), tmp_path / "out")
    rb.convert(saved(tmp_path / "logs" / f"2{name}", [records[0] | {"obs": 9}]), tmp_path / "out")
    found = read_source(tmp_path / "out").rows
    assert {key: found[key].to_pylist() for key in cells} == {
        key: [*each, each[0]] for key, each in cells.items()
    }
    assert rb.verify(tmp_path / "out")["ok"]
