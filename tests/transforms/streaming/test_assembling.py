"""Events in, rows out, through TestStream."""

import functools
import random

import apache_beam as beam
import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.nests import map_nest
from rollbeam.errors import StorageError
from rollbeam.io.dataset.verification import verify
from rollbeam.io.steps.events import assembly
from rollbeam.io.storage.location import Location
from tests.support import datasets, rollouts
from tests.support.cli import stored_rows
from tests.support.replay import assert_replays, table_of
from tests.transforms.streaming.running import (
    DAY,
    as_json,
    dead_letters,
    episode,
    event,
    ingest,
    pipeline,
    run,
    stored_steps,
    stream,
)

ENVS = ["CartPole-v1", f"{rollouts.ENVS}:image", f"{rollouts.ENVS}:nested"]


@functools.cache
def recording(env):
    plan = rollouts.plan(env, episodes=5, infos=True)
    batches, steps = rollouts.play(plan), []
    for piece in (piece for batch in batches for piece in batch):
        columns = {name: piece.column(name) for name in piece.columns}
        for row, t in enumerate(piece.t.tolist()):
            last = row == piece.num_steps - 1
            step = {"eps_id": piece.ids[0], "t": t, **map_nest(lambda leaf, row=row: leaf[row], columns)}
            steps.append(step | {"terminateds": last and piece.terminated[0]})
            steps[-1]["truncateds"] = last and piece.truncated[0]
    return plan, table_of(batches).sort_by([("eps_id", "ascending"), ("t", "ascending")]), steps


def ours(step):
    return rb.encode_step(**step | {"infos": decode_info(step["infos"])})


def theirs(step):
    return msgpack.packb(step, default=msgpack_numpy.encode)


def check_any_order(folder, monkeypatch, env, seed):
    rng, (plan, rows, steps) = random.Random(seed), recording(env)
    monkeypatch.setattr(assembly, "PIECE_STEPS", rng.choice([3, 7, 4096]))
    events = [rng.choice([ours, theirs, as_json])(step) for step in steps for _ in range(rng.randint(1, 3))]
    rng.shuffle(events)
    cuts, script, now = sorted(rng.sample(range(1, len(events)), 3)), [], 1000
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        now += rng.choice([1, 30, 700])  # Some pauses outlast the time-out, and some events are late.
        script += [now, (now - rng.choice([0, 0, 900]), events[start:stop])]
    writing = {"max_rows_per_file": rng.choice([25, None])}
    ingest(folder, script, writing, spaces=env)

    stored = stored_rows(folder / "rows")
    assert sorted(stored.column_names) == sorted(rows.column_names)
    assert stored.select(rows.column_names).equals(rows.replace_schema_metadata(None))
    assert_replays(stored, plan.origin())
    assert not dead_letters(folder) and not verify(Location.of(folder / "rows")).problems
    assert [bool(one.whole.all()) for one in rb.open_dataset(folder / "rows").episodes()] == [True] * 5


@pytest.mark.parametrize(("seed", "env"), list(enumerate(ENVS)))
def test_any_shuffling_and_repetition_gives_the_recordings_rows(tmp_path, monkeypatch, env, seed):
    check_any_order(tmp_path, monkeypatch, env, seed)


@pytest.mark.faults
@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("seed", range(10, 20))
def test_many_more_orders(tmp_path, monkeypatch, env, seed):
    check_any_order(tmp_path, monkeypatch, env, seed)


def test_an_abandoned_episode_goes_out_open_and_late_steps_still_land(tmp_path):
    gap, abandoned, never = episode("gap", 4), episode("abandoned", 4), episode("never", 3)
    script = [[gap[0], gap[2], gap[3], *abandoned[:2], *never[:2]], 59, 61, 100, [*gap, abandoned[1]]]
    batches = ingest(tmp_path, [*script, 3 * DAY, abandoned[2:]], episode_timeout=60)
    pieces = [
        (time, one.ids[0], one.t.tolist(), one.terminated[0]) for batch, time in batches for one in batch
    ]
    assert sorted(pieces) == [
        (60, "abandoned", [0, 1], False),
        (60, "gap", [0], False),
        (60, "gap", [2, 3], True),
        (60, "never", [0, 1], False),
        (100, "gap", [1], False),
        (3 * DAY, "abandoned", [2, 3], True),
    ]
    read = {
        one.ids[0]: (one.t.tolist(), one.whole[0]) for one in rb.open_dataset(tmp_path / "rows").episodes()
    }
    assert read == {"gap": ([0, 1, 2, 3], True), "abandoned": ([0, 1, 2, 3], True), "never": ([0, 1], False)}
    assert not dead_letters(tmp_path)


def test_a_repeat_is_dropped_for_a_day_then_a_dead_letter_and_after_31_days_new(tmp_path):
    steps = episode("a", 3)
    script = [steps, DAY, steps, 2 * DAY, (0, [steps[0]]), 31 * DAY, [steps[1]], 32 * DAY, [steps[2]]]
    batches = run_only(tmp_path, script)
    assert [batch.t.tolist() for batch, _ in batches] == [[0, 1, 2], [2]]
    assert sorted(letter for letter, _ in dead_letters(tmp_path)) == steps[:2]
    assert all("too long ago" in reason for _, reason in dead_letters(tmp_path))


def run_only(folder, script, **options):
    return run(script, lambda events: events | rb.AssembleEpisodes(dead_letters=folder / "dead", **options))


def test_bad_events_keep_their_bytes_and_reason_and_hold_nothing_up(tmp_path):
    bad = {
        event("x", 0, Obs=1): "'Obs' cannot name a column",
        event("x", 0, obs=[1, 2, 3], new_obs=None): "episode x, step 0: obs has shape (3,)",
        b"\xff\x00": "neither a msgpack map nor JSON",
        event("a", 7): "the episode ended at step 2",
    }
    after = {event("a", 1, rewards=9): "another event for this step", event("b", 2): "ended at step 1"}
    after[event("x", 0, actions=0.5)] = "actions has the float64 value 0.5"
    ingest(tmp_path, [[*bad, *episode("a", 3), *episode("b", 2)], 10, list(after)])
    assert stored_steps(tmp_path) == [("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 1)]
    assert stored_rows(tmp_path / "rows")["rewards"].to_pylist() == [0, 1, 2, 0, 1]
    letters = dead_letters(tmp_path)
    assert sorted(letter for letter, _ in letters) == sorted(bad | after)
    assert all((bad | after)[letter] in reason for letter, reason in letters), letters


def test_an_existing_dataset_settles_the_types_even_against_the_first_event(tmp_path):
    datasets.write(tmp_path / "rows", [datasets.episodes([1], extras={"vf": np.zeros(1, np.float32)})])
    poison = event("x", 0, True, obs=[1, 2, 3], new_obs=[1, 2, 3])
    ingest(tmp_path, [[poison], 1, [event("j", 0, vf=0.1), event("j", 1, True)]], like=tmp_path / "rows")
    rows = stored_rows(tmp_path / "rows")
    assert rows["obs"].type.value_type == rows["vf"].type == pa.float32()
    assert rows["vf"].to_pylist() == [0, float(np.float32(0.1)), None]
    assert [letter for letter, _ in dead_letters(tmp_path)] == [poison]


def test_short_episodes_share_batches(tmp_path):
    batches = run_only(tmp_path, [[event(number, 0, True) for number in range(100)]])
    assert sorted(int(eps_id) for batch, _ in batches for eps_id in batch.ids) == list(range(100))
    assert len(batches) <= 32


def test_dead_letters_that_cannot_be_written_fail_the_job(tmp_path):
    (tmp_path / "dead").write_text("a file is in the way")
    with pytest.raises(StorageError, match="dead"):
        run_only(tmp_path, [[b"junk"]])


@pytest.mark.faults
def test_saved_events_can_be_assembled_in_a_batch_job(tmp_path):
    events = [*episode("a", 3), *episode("a", 3), event("open", 1), b"junk"]
    with beam.Pipeline("FnApiRunner", argv=[]) as graph:
        episodes = graph | beam.Create(events) | rb.AssembleEpisodes(dead_letters=tmp_path / "dead")
        episodes | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "rows")
    assert stored_steps(tmp_path) == [("a", 0), ("a", 1), ("a", 2), ("open", 1)]
    assert [letter for letter, _ in dead_letters(tmp_path)] == [b"junk"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give dead_letters"),
        ({"like": "rows"}, "like is for events"),
        ({"dead_letters": "dead", "mapping": {"obs": "x"}}, "do not apply"),
        ({"dead_letters": "dead", "episode_timeout": 0}, "seconds above 0"),
        ({"dead_letters": "rows/dead", "like": "rows"}, "would lie in the dataset"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, message):
    with pytest.raises(rb.RollbeamError, match=message):
        pipeline() | stream([b""]) | beam.Map(bytes).with_output_types(bytes) | rb.AssembleEpisodes(**options)


@pytest.mark.parametrize("odd", [{"obs": [0.0], "new_obs": [0.0]}, {"actions": 0, "speed": "n/a"}])
def test_one_odd_first_event_settles_nothing_and_new_keys_become_columns(tmp_path, odd):
    good = [event(name, 0, True, actions=0.5, speed=1) for name in "abc"]
    later = [event("d", 0, True, actions=0.5, region="eu", speed=[1, 2])]
    ingest(tmp_path, [[event("odd", 0, True, **odd)], 10, good, 20, later])
    rows = {row["eps_id"]: row for row in stored_rows(tmp_path / "rows").to_pylist()}
    assert rows.keys() == {*"abcd", *["odd"] * ("obs" not in odd)} and len(dead_letters(tmp_path)) == (
        "obs" in odd
    )
    assert (rows["d"]["region"], rows["a"]["region"]) == ("eu", None)
    assert "[1,2]" in (rows["d"]["speed"], rows["d"].get("speed_text"))


def test_old_events_that_are_replayed_to_a_new_job_land_once_and_never_stop_the_writer(tmp_path):
    events, still_open = episode("a", 3), [event("b", 0), event("b", 1)]
    ingest(tmp_path, [events])
    late = [(0, still_open), 41 * DAY, (0, still_open), 42 * DAY]
    ingest(tmp_path, [40 * DAY, (0, events[1:]), *late, [event("c", 0, True)]], like=tmp_path / "rows")
    ingest(tmp_path, [[event("a", 1, rewards=7), event("b", 2, True)]], like=tmp_path / "rows")
    assert stored_steps(tmp_path) == [
        (name, t) for name, count in zip("abc", (3, 3, 1), strict=True) for t in range(count)
    ]
    assert rb.inspect(tmp_path / "rows")["episodes"] == 3 and rb.verify(tmp_path / "rows")["ok"]
    (kept,) = (tmp_path / "rows/_skipped").glob("*.rows")
    assert pq.read_table(kept)["rewards"].to_pylist() == [7]
