import shutil
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError, StorageError
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import new_commit
from rollbeam.io.storage.location import Location
from rollbeam.recording import background
from rollbeam.recording.live_writer import LiveWriter
from rollbeam.recording.spool import publish_abandoned
from tests.recording.reference import Counter, counted, play, rows, until
from tests.support.datasets import episodes


@pytest.fixture
def before(path, monkeypatch):
    """`before(method, action)` runs `action` ahead of that operation on the dataset, until it is undone."""

    def patch(method, action):
        real = getattr(Location, method)

        def patched(self, *arguments, **keywords):
            if self.url.startswith(str(path)):
                action(self, lambda: real(self, *arguments, **keywords))
            return real(self, *arguments, **keywords)

        monkeypatch.setattr(Location, method, patched)
        return lambda: monkeypatch.setattr(Location, method, real)

    return patch


def fail(*_):
    raise StorageError("the store is down.")


def lose_reply(_, operation):
    operation()
    fail()


def abandon(path, before, method="upload", action=fail):
    mend = before(method, action)
    env = rb.RecordEpisodes(Counter(), path, max_rows_per_file=10)
    play(env, 5)
    with pytest.raises(StorageError, match="5 rows are kept in"):
        env.close()
    env.close()
    mend()


def file_rows(path):
    return [pq.read_metadata(file).num_rows for file in sorted(path.glob("data/*"))]


def test_full_files_are_committed_unasked_and_end_with_an_episode(path):
    with rb.RecordEpisodes(Counter(length=7), path, max_rows_per_file=20) as env:
        play(env, 50)
        until(lambda: env.stats.rows_written == 42)
        assert env.stats.buffered_rows == 8
    assert file_rows(path) == [14, 14, 14, 8] and counted(path) == list(range(50))


def test_files_rotate_by_size(path):
    noise = np.random.default_rng(0).random((3000, 1000), np.float32)
    with LiveWriter(path, origin={}, max_file_size="1MB") as writer:
        writer.write(episodes([10] * 300, width=1000, obs=noise))
        until(lambda: writer.stats.files_written)
    assert sum(file_rows(path)) == 3000
    assert max(file.stat().st_size for file in path.glob("data/*")) <= 10**6


def test_an_idle_loop_in_the_middle_of_an_episode_is_committed_in_time(path):
    with rb.RecordEpisodes(Counter(length=8), path, max_file_seconds=0.1) as env:
        play(env, 5)
        until(lambda: counted(path) == list(range(5)))
        play(env, 3, reset=False)
    (episode,) = rb.open_dataset(path).episodes()
    assert episode.num_steps == 8 and episode.terminated[0] and rb.open_dataset(path).num_episodes == 1


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_pieces_land_once_in_files_under_the_cap(path, seed):
    rng = np.random.default_rng(seed)
    cap, lengths = int(rng.integers(5, 30)), rng.integers(1, 40, 8).tolist()
    left = list(episodes(lengths))
    with LiveWriter(path, origin={}, max_rows_per_file=cap) as writer:
        while left:
            piece = left.pop(rng.integers(len(left)))
            cut = int(rng.integers(1, piece.num_steps + 1))
            writer.write(piece.slice_rows(0, cut))
            if cut < piece.num_steps:
                left.append(piece.slice_rows(cut, piece.num_steps))
    dataset = rb.open_dataset(path)
    assert {each.ids[0]: each.rewards.tolist() for each in dataset.episodes()} == {
        f"e{number}": list(range(length)) for number, length in enumerate(lengths)
    }
    assert max(file_rows(path)) <= cap and dataset.num_episodes == 8
    assert not CommitLog(Location.of(path)).state.open


def test_rows_of_another_type_are_refused_at_once_and_cost_nothing(path):
    with LiveWriter(path, origin={}) as writer:
        writer.write(episodes([3], ending=Ending.OPEN))
        with pytest.raises(DataError, match="type never changes"):
            writer.write(episodes([3], "f", width=3))
    assert len(rows(path)) == 3


def test_a_stuck_store_stops_the_loop_and_drops_nothing(path, before, monkeypatch):
    monkeypatch.setattr(background, "BUFFER_BYTES", 10_000)
    monkeypatch.setattr(background, "BACKLOG_SEGMENTS", 2)
    gate, uploading = threading.Event(), threading.Event()
    before("upload", lambda *_: (uploading.set(), gate.wait(60)))
    env = rb.RecordEpisodes(Counter(), path, max_rows_per_file=14)
    loop = threading.Thread(target=play, args=(env, 400))
    loop.start()
    until(uploading.is_set)
    loop.join(1)
    held = env.stats.buffered_rows
    gate.set()
    loop.join()
    env.close()
    assert 0 < held < 200 and counted(path) == list(range(400))


def test_a_failed_store_raises_in_the_loop_and_the_next_recorder_publishes_everything(path, before, spool):
    inner = Counter()
    env = rb.RecordEpisodes(inner, path, max_rows_per_file=10)
    play(env, 4)
    env.flush()
    mend = before("upload", fail)
    with pytest.raises(StorageError, match=r"the store is down.*rows are kept in"):
        until(lambda: play(env, 3, reset=False))
    for call in (env.flush, env.close):
        with pytest.raises(StorageError):
            call()
    assert counted(path) == list(range(4))
    mend()
    rb.RecordEpisodes(Counter(), path).close()
    assert counted(path) == list(range(inner.count)) and not list(spool.iterdir())


@pytest.mark.parametrize("action", [fail, lose_reply])
@pytest.mark.parametrize("method", ["upload", "create", "move_to"])
def test_a_failure_at_any_stage_is_recovered_once(path, before, spool, method, action):
    abandon(path, before, method, action)
    landed = CommitLog(Location.of(path)).state.totals.steps
    assert publish_abandoned(Location.of(path)) == 5 - landed
    assert counted(path) == list(range(5)) and not list(spool.iterdir())


def test_a_spool_that_comes_back_adds_nothing(path, before, spool, tmp_path):
    abandon(path, before)
    shutil.copytree(spool, tmp_path / "copy")
    assert publish_abandoned(Location.of(path)) == 5
    assert publish_abandoned(Location.of(path), tmp_path / "copy") == 0
    assert counted(path) == list(range(5))


def test_two_recoveries_at_once_publish_once(path, before):
    abandon(path, before)
    second = []
    before("upload", lambda *_: second.append(publish_abandoned(Location.of(path))))
    assert (publish_abandoned(Location.of(path)), second) == (5, [0])
    assert counted(path) == list(range(5))


def test_files_condemned_by_clean_are_uploaded_again(path, before):
    names = []

    def condemn_the_first(location, _):
        names.append(location.name)
        if len(names) == 1:
            CommitLog(Location.of(path)).append(new_commit("clean", condemned=names[:]))

    before("upload", condemn_the_first)
    with rb.RecordEpisodes(Counter(), path) as env:
        play(env, 5)
    assert len(set(names)) == 2 and counted(path) == list(range(5))


@pytest.mark.parametrize("pattern", ["*/*.json", "*/_staging/*.staged"])
def test_a_damaged_spool_is_kept_and_reported_and_blocks_nothing(path, before, spool, caplog, pattern):
    abandon(path, before)
    (file,) = spool.glob(pattern)
    intact = file.read_bytes()
    file.write_bytes(intact[:-9])
    with rb.RecordEpisodes(Counter(5), path) as env:
        play(env, 2)
    assert "cannot be published now" in caplog.text and counted(path) == [5, 6]
    file.write_bytes(intact)
    assert publish_abandoned(Location.of(path)) == 5 and counted(path) == list(range(7))


def test_a_full_local_disk_says_how_much_is_lost(path, monkeypatch):
    env = rb.RecordEpisodes(Counter(), path)
    play(env, 5)
    monkeypatch.setattr(Location, "write_bytes", fail)
    with pytest.raises(StorageError, match="last 5 rows did not reach local disk"):
        env.close()


def test_ctrl_c_at_each_line_of_ours_repeats_and_loses_no_finished_step(path):
    class Interrupter:
        def __init__(self, lines):
            self.lines = lines

        def __call__(self, frame, event, _):
            if "/rollbeam/recording/" not in frame.f_code.co_filename:
                return None
            self.lines -= event == "line"
            if self.lines == 0:
                raise KeyboardInterrupt
            return self

    finished, line, interrupted = [], 0, True
    while interrupted:
        line += 1
        inner = Counter(10 * line)
        with rb.RecordEpisodes(inner, path / str(line)) as env:
            env.reset()
            sys.settrace(Interrupter(line))
            try:
                finished.append(env.step(0)[1])
                env._recorder.background.begin_closing()
                interrupted = False
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
        assert counted(path / str(line)) in ([[10 * line]] if 10 * line in finished else [[], [10 * line]])
    assert line > 40 and len(finished) > 1
