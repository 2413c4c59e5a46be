"""What a transform of `convert` is given: whole episodes, or with `stepwise` small pieces."""

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import BATCH_BYTES, Ending
from rollbeam.errors import DataError, UsageError
from rollbeam.pipelines import edits
from tests.support.datasets import episodes, write
from tests.support.upkeep import episode, write_log


def countdown(batch):
    """Each step's reward becomes the number of steps that follow it in its piece."""
    return batch.replace(rewards=np.concatenate([np.arange(length)[::-1] for length in batch.lengths]))


def reward_the_end(batch):
    return batch.replace(rewards=1.0 * batch.is_last)


def rewards(path):
    return {each.ids[0]: each.rewards.tolist() for each in rb.open_dataset(path).episodes()}


def counted_down(lengths):
    return {f"e{number}": list(range(length))[::-1] for number, length in enumerate(lengths)}


@pytest.fixture
def filmed(tmp_path):
    """Two episodes of 300 steps with a 96x96 camera, each larger than a batch."""
    frames = np.broadcast_to(np.arange(600).astype(np.uint8)[:, None, None, None], (600, 96, 96, 3))
    obs = {"camera": frames, "state": np.arange(600.0)}
    write(tmp_path / "source", [episodes([300, 300], obs=obs, new_obs=obs)])
    return tmp_path / "source"


def test_an_episode_larger_than_a_batch_comes_whole(filmed, tmp_path):
    rb.convert(filmed, tmp_path / "data", transform=countdown)
    assert rewards(tmp_path / "data") == counted_down([300, 300])
    assert (
        rb.open_dataset(tmp_path / "data").episode("e1").steps["obs"]
        == (rb.open_dataset(filmed).episode("e1").steps["obs"])
    )


@pytest.mark.parametrize("seed", range(4))
def test_episodes_that_lie_in_several_files_come_whole(tmp_path, seed):
    chance = np.random.default_rng(seed)
    lengths = chance.integers(1, 12, 9).tolist()
    pieces = list(episodes(lengths).cut(chance.integers(1, sum(lengths), 6)))
    order = chance.permutation(len(pieces)) if seed % 2 else range(len(pieces))
    write(tmp_path / "source", [pieces[n] for n in order], max_rows_per_file=7)
    rb.convert(tmp_path / "source", tmp_path / "data", transform=countdown, workers=1 + (seed == 3))
    assert rewards(tmp_path / "data") == counted_down(lengths)


def test_a_graph_joins_files_too(tmp_path):
    write(tmp_path / "source", [episodes([5, 4])], max_rows_per_file=3)
    transform, beam_args = f"{__name__}:countdown", ["--runner=FnApiRunner"]
    rb.convert(tmp_path / "source", tmp_path / "data", transform=transform, beam_args=beam_args)
    assert rewards(tmp_path / "data") == counted_down([5, 4])


@pytest.mark.parametrize("where", [None, "length > 1"])
def test_an_episode_in_rotated_logs_comes_whole(tmp_path, where):
    steps = episode("e0", 5, "ann") + episode("e1", 4, "bob")
    for hour in range(3):
        write_log(tmp_path / f"logs/{hour}.csv", steps[3 * hour :][:3], numbered=False)
    rb.convert(tmp_path / "logs", tmp_path / "data", transform=countdown, where=where)
    assert rewards(tmp_path / "data") == counted_down([5, 4])


def test_the_last_step_is_marked_for_every_ending_but_never_while_open(tmp_path):
    marks = episodes([2] * 5, endings=list(Ending)).is_last
    assert marks.tolist() == [False, False] + [False, True] * 4
    for hour in range(2):
        write_log(tmp_path / f"logs/{hour}.csv", episode("a", 4, "ann")[2 * hour :][:2])
        rb.convert(tmp_path / "logs", tmp_path / "data", transform=reward_the_end)
    assert rewards(tmp_path / "data") == {"a": [0, 0, 0, 1]}


def test_too_large_an_episode_needs_stepwise(filmed, tmp_path, monkeypatch, cli):
    assert edits.MOST_EPISODE_BYTES > 1000 * (2 * 480 * 640 * 3 + 10_000)
    monkeypatch.setattr(edits, "MOST_EPISODE_BYTES", 300 * 96 * 96 * 3)
    command = ["convert", filmed, tmp_path / "data", "--transform", f"{__name__}:reward_the_end"]
    refused = cli(*command)
    assert (
        refused.status == 2
        and "episode e0" in refused.err
        and "add --stepwise." in " ".join(refused.err.split())
    )
    assert not (tmp_path / "data/data").exists()
    assert cli(*command, "--stepwise").status == 0
    assert rewards(tmp_path / "data") == {name: [0] * 299 + [1] for name in ("e0", "e1")}
    rb.convert(filmed, tmp_path / "dropped", drop=["obs.state"])
    sizes = []
    rb.convert(filmed, tmp_path / "seen", transform=lambda b: sizes.append(b.nbytes) or b, stepwise=True)
    assert max(sizes) < 1.1 * BATCH_BYTES
    monkeypatch.setattr(edits, "MOST_EPISODE_BYTES", 310 * 96 * 96 * 3)  # The limit is for each episode.
    assert rb.convert(filmed, tmp_path / "fits", transform=countdown)["steps"] == 600


def test_a_name_that_cannot_be_dropped_is_answered_with_the_members(filmed, tmp_path):
    with pytest.raises(UsageError, match=r"Choose from obs.camera, obs.state, rewards, new_obs\.$"):
        rb.convert(filmed, tmp_path / "data", drop=["observation.camera"])


@pytest.mark.parametrize("values", [[True, False], np.ones(2), ["a", "b"]])
def test_a_value_for_each_episode_is_answered_with_repeat(values):
    batch = episodes([2, 3])
    with pytest.raises(DataError, match=r"success: .* 5 steps.* np.repeat\(values, batch.lengths\)"):
        batch.replace(success=values)
