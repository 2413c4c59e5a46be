"""The benchmark's checks pass true outputs and fail faulty ones. Nothing here is timed."""

import json

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import scale
from benchmarks.peers.checks import VALUES, MismatchError, check_close, check_rows
from benchmarks.peers.meter import Meter
from benchmarks.peers.parquet_rows import check_stored, digest, table_of
from benchmarks.peers.replay import check_replay
from benchmarks.peers.tasks import Source, cartpole, play

SEED = 7
ROW = 5


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))


def shifted(name):
    return lambda table: replaced(table, name, table[name].to_pylist()[1:] + table[name].to_pylist()[:1])


def altered(name, change):
    def fault(table):
        values = table[name].to_pylist()
        values[ROW] = change(values[ROW])
        return replaced(table, name, values)

    return fault


def one_bit_off(vector):
    return [*vector[:-1], float(np.nextafter(np.float32(vector[-1]), np.float32(9)))]


FAULTS = {
    "lost": lambda table: pa.concat_tables([table[:ROW], table[ROW + 1 :]]),
    "lost last": lambda table: table[:-1],
    "repeated": lambda table: pa.concat_tables([table[: ROW + 1], table[ROW:]]),
    "repeated in place of another": lambda table: table.take([0, 0, *range(2, len(table))]),
    **{
        f"shifted {name}": shifted(name)
        for name in ("eps_id", "t", "obs", "actions", "new_obs", "terminateds")
    },
    "altered obs": altered("obs", one_bit_off),
    "altered new_obs": altered("new_obs", one_bit_off),
    "altered action": altered("actions", lambda action: 1 - action),
    "altered reward": altered("rewards", lambda reward: np.nextafter(reward, 2)),
    "altered flag": altered("truncateds", lambda _: True),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


@pytest.fixture(scope="module")
def source():
    return play(cartpole(), 60, SEED)


def stored(table, folder, **options):
    folder.mkdir(exist_ok=True)
    pq.write_table(table, folder / "rows.parquet", **options)
    return folder


def recording(source, own_vector):
    """As `record` would leave one slot's episodes."""
    if not own_vector:
        rows = source.rows()
        return replaced(table_of(source), "eps_id", [f"key-0-0-{count}" for count in rows["episode"]])
    env, random, rows = gym.make_vec("CartPole-v1", 1, "vector_entry_point"), np.random.default_rng(SEED), []
    obs = env.reset(seed=SEED)[0].copy()
    for count in range(3):
        t, ended = 0, False
        while not ended:
            actions = random.integers(2, size=1)
            new_obs, reward, terminated, truncated, _ = env.step(actions)
            values = (each[0].tolist() for each in (obs, actions, reward, new_obs, terminated, truncated))
            rows.append({"eps_id": f"key-0-0-{count}", "t": t, **dict(zip(VALUES, values, strict=True))})
            obs, t, ended = new_obs.copy(), t + 1, terminated[0] or truncated[0]
        obs = env.step(np.zeros(1, int))[0].copy()
    return pa.Table.from_pylist(rows, table_of(source).schema)


@each_fault
def test_a_faulty_file_fails_and_changes_the_digest(source, fault, tmp_path):
    table = table_of(source)
    true = stored(table, tmp_path / "true")
    reordered = stored(table.take(np.arange(len(table))[::-1]), tmp_path / "reordered", row_group_size=20)
    faulty = stored(fault(table), tmp_path / "faulty")
    check_stored(true, "cartpole", source)
    check_stored(reordered, "cartpole", source)
    with pytest.raises(MismatchError):
        check_stored(faulty, "cartpole", source)
    assert digest(true, "cartpole") == digest(reordered, "cartpole") != digest(faulty, "cartpole")


@each_fault
@pytest.mark.parametrize("own_vector", [False, True])
def test_a_faulty_recording_does_not_replay(source, own_vector, fault, tmp_path):
    origin = {"env": "CartPole-v1", "own_vector": own_vector, "slots": 1, "first_seed": SEED}
    (tmp_path / "_commits").mkdir()
    (tmp_path / "_commits" / "01.json").write_text(json.dumps({"origin": origin}))
    table = recording(source, own_vector)
    assert check_replay(stored(table, tmp_path), "cartpole") == len(table)
    with pytest.raises(MismatchError):
        check_replay(stored(fault(table), tmp_path), "cartpole")


@pytest.mark.parametrize(
    "change",
    [
        lambda column: column[1:],
        lambda column: column[:-1],
        lambda column: np.concatenate([column, column[-1:]]),
        lambda column: np.roll(column, 1, axis=0),
        lambda column: np.ma.masked_array(column, mask=True),
    ],
)
def test_rows_without_step_numbers_must_be_all_there_in_order(source, change):
    rows = {name: source.rows()[name] for name in VALUES}
    check_rows([{name: rows[name][part] for name in VALUES} for part in (slice(9), slice(9, None))], source)
    with pytest.raises(MismatchError):
        check_rows([{name: change(column) for name, column in rows.items()}], source)


def test_one_wrong_pixel_fails_in_the_compact_layout(tmp_path):
    frames = np.random.default_rng(SEED).integers(256, size=(4, 4, 84, 84), dtype=np.uint8)
    source = Source(frames, np.arange(3), np.zeros(3), np.array([3]), np.array([True]), np.array([False]))
    compact = replaced(table_of(source), "new_obs", [None, None, frames[3].tobytes()])
    check_stored(stored(compact, tmp_path), "pong", source)
    frames[3, 3, 83, 83] ^= 1
    with pytest.raises(MismatchError, match="episode 0, step 2: new_obs differs"):
        check_stored(tmp_path, "pong", source)


@pytest.mark.parametrize("wrong", [1.000001, float("nan")])
def test_a_job_whose_check_fails_leaves_no_figure(wrong, tmp_path):
    meter = Meter(tmp_path)
    meter.measure("right", lambda rows, _: rows, (1, 9), lambda _: check_close({"is": 1}, {"is": 1}, 1e-8))
    with pytest.raises(MismatchError):
        meter.measure(
            "wrong", lambda rows, _: rows, (1, 9), lambda _: check_close({"is": wrong}, {"is": 1}, 1e-8)
        )
    assert {name: sample["rows"] for name, sample in meter.samples.items()} == {"right": 9}


def test_rounds_give_way_between_runs_and_check_the_last_whole_output(tmp_path):
    events = []

    def job(rows, output):
        events.append(rows)
        output.write_text(str(len(events)))
        return rows

    meter = Meter(tmp_path, rounds=2, give_way=lambda: events.append("other"))
    meter.measure("job", job, (1, 9), lambda output: events.append(output.read_text()), pipeline=True)
    assert events == [1, "other", 1, 9, "other", 1, 9, "7"]


def test_the_scale_benchmark_commits_files_that_are_published_and_indexed(tmp_path, capsys, caplog):
    scale.single_worker(tmp_path, counts=[3])
    assert "3 work items" in capsys.readouterr().out
    assert len(list((tmp_path / "3" / "data").glob("*.parquet"))) == 3
    assert not caplog.records
