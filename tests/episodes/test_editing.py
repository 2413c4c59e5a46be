"""`Episodes.replace`, and `convert` with a transform or dropped columns."""

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.episodes.gym_spaces import to_gymnasium
from rollbeam.episodes.transitions import from_transitions
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset import writer
from tests.support.cli import stored_rows
from tests.support.upkeep import episode, write_log

RNG = np.random.default_rng(0)
TOP, STATE = RNG.integers(0, 256, (7, 20, 20, 3), np.uint8), RNG.random((7, 2), np.float32)
SPACE = gym.spaces.Dict(top=gym.spaces.Box(0, 255, (20, 20, 3), np.uint8), state=gym.spaces.Box(0, 1, (2,)))
# Of the seven observations of two episodes, those of each step and those that follow.
BEFORE, AFTER = [0, 1, 2, 4, 5], [1, 2, 3, 5, 6]


def robot(finals=True):
    rows = slice(None) if finals else BEFORE
    return rb.Episodes.from_arrays(
        obs={"top": TOP[rows], "state": STATE[rows]},
        actions=np.arange(5),
        rewards=np.arange(5.0),
        terminated=True,
        lengths=[3, 2],
        ids=["a", "b"],
        outputs={"goal": np.ones(5)},
        observation_space=SPACE,
    )


def stored(batch, path):
    rb.write(batch, path)
    assert rb.verify(path)["ok"]
    (columns,) = rb.open_dataset(path).transitions()
    return columns


def halve(top):
    assert type(top) is np.ndarray  # Image libraries take no masks.
    return top[:, ::2, ::2]


def shrink(batch):
    return batch.replace(**{"obs.top": halve}, rewards=lambda rewards: rewards * 10)


@pytest.mark.parametrize("finals", [True, False])
@pytest.mark.parametrize(
    "edit",
    [
        shrink,
        lambda batch: batch.replace(
            obs=lambda obs: obs | {"top": halve(obs["top"])}, rewards=batch.rewards * 10
        ),
        lambda batch: batch.replace(
            obs=batch.obs | {"top": halve(batch.obs["top"])},
            new_obs=batch.new_obs | {"top": halve(np.ma.getdata(batch.new_obs["top"]))},
            rewards=batch.rewards * 10,
        ),
    ],
)
def test_images_are_resized_and_rewards_relabelled(tmp_path, finals, edit):
    batch = edit(robot(finals))
    assert to_gymnasium(batch.spec.observation)["state"] == SPACE["state"]
    found, known = stored(batch, tmp_path), np.array([True, True, finals, True, finals])
    np.testing.assert_array_equal(found["obs"]["top"], TOP[BEFORE, ::2, ::2])
    np.testing.assert_array_equal(found["new_obs"]["top"][known], TOP[AFTER, ::2, ::2][known])
    assert (~np.ma.getmaskarray(found["new_obs"]["state"])[:, 0] == known).all()
    assert found["rewards"].tolist() == [0, 10, 20, 30, 40] and found["terminateds"].tolist() == [
        0,
        0,
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("finals", [True, False])
def test_a_column_is_added_and_others_dropped(tmp_path, finals):
    batch, embedding = robot(finals), RNG.random((5, 384), np.float32)
    found = stored(batch.replace(embedding=embedding, goal=None, **{"obs.top": None}), tmp_path)
    assert found["embedding"].dtype == np.float32 and (found["embedding"] == embedding).all()
    assert "goal" not in found and list(found["obs"]) == list(found["new_obs"]) == ["state"]
    assert "goal" in batch.columns and "top" in batch.obs


def test_values_for_obs_never_leave_a_stale_or_lost_final_observation():
    with pytest.raises(UsageError, match="lacks the final observations"):
        robot().replace(obs=STATE[BEFORE])
    for batch in (robot(False).replace(obs=STATE[BEFORE]), robot().replace(obs=STATE[BEFORE], new_obs=None)):
        assert batch.new_obs[:, 0].tolist() == [*STATE[1:3, 0], None, STATE[5, 0], None]


def test_changed_values_lose_their_declared_bounds_unless_new_ones_are_given():
    wider = gym.spaces.Box(0, 2, (2,))
    batch = robot().replace(obs=lambda obs: obs["state"] * 2)
    assert to_gymnasium(batch.spec.observation).high[0] > 2
    assert to_gymnasium(batch.replace(observation_space=wider).spec.observation) == wider


@pytest.mark.parametrize(
    ("columns", "told"),
    [
        ({"rewards": np.ones(4)}, "expected 5 values"),
        ({"t": np.arange(5)}, "cannot be changed"),
        ({"actions": None}, "cannot be changed"),
        ({"gaol": None}, "no column 'gaol'"),
        ({"obs.wrist": None}, "Choose from state, top|Choose from top, state"),
        ({"new_obs": STATE[AFTER]}, "expected the members"),
        ({"new_obs": lambda obs: obs["state"]}, "no longer has the type"),
    ],
)
def test_what_does_not_fit_is_refused(columns, told):
    with pytest.raises(rb.RollbeamError, match=told):
        robot().replace(**columns)


def test_from_arrays_takes_back_what_an_episode_gives():
    (batch, _) = robot(False)
    given = {"actions": batch.actions, "rewards": batch.rewards, "terminated": True, "ids": "a"}
    masked_final = np.ma.concatenate([batch.obs["state"], batch.new_obs["state"][-1:]])
    for obs, new_obs in ((batch.obs["state"], batch.new_obs["state"]), (masked_final, None)):
        again = rb.Episodes.from_arrays(obs=obs, new_obs=new_obs, **given)
        assert again.new_obs[:, 0].tolist() == [*STATE[1:3, 0], None]


def test_convert_transforms_and_then_drops(cli, tmp_path):
    rb.write(robot(False), tmp_path / "source")
    options = ["--transform", f"{__name__}:shrink", "--drop", "goal", "--drop", "obs.state"]
    assert cli("convert", tmp_path / "source", tmp_path / "small", *options).status == 0
    (found,) = rb.open_dataset(tmp_path / "small").transitions()
    assert "goal" not in found and list(found["obs"]) == ["top"] and found["rewards"][1] == 10
    np.testing.assert_array_equal(found["obs"]["top"], TOP[BEFORE, ::2, ::2])
    assert cli("convert", tmp_path / "source", tmp_path / "small", *options, "--json").json["already_done"]
    forgot = cli("convert", tmp_path / "source", tmp_path / "small")
    assert forgot.status == 2 and "drop goal" in forgot.err
    misspelt = cli("convert", tmp_path / "source", tmp_path / "other", "--drop", "gaol")
    assert misspelt.status == 2 and not [path for path in (tmp_path / "other").rglob("*") if path.is_file()]


def test_a_scheduled_transform_may_change_the_type_of_obs(tmp_path):
    for hour in range(2):
        write_log(tmp_path / f"logs/{hour}.csv", episode("a", 4, "ann")[2 * hour :][:2], numbered=False)
        rb.convert(
            tmp_path / "logs", tmp_path / "data", transform=lambda b: b.replace(obs=lambda x: np.c_[x, -x])
        )
    assert stored_rows(tmp_path / "data")["obs"].to_pylist() == [[t + 0.5, -t - 0.5] for t in range(4)]


@pytest.mark.parametrize(
    ("transform", "told"),
    [
        (lambda batch: None, "same episodes"),
        (lambda batch: batch.slice(0, 1), "same episodes"),
        (lambda batch: 1 / 0, "ZeroDivision"),
    ],
)
def test_a_transform_that_loses_steps_or_fails_writes_nothing(tmp_path, transform, told):
    rb.write(robot(), tmp_path / "source")
    with pytest.raises(DataError, match=f"episode a: .*{told}"):
        rb.convert(tmp_path / "source", tmp_path / "data", transform=transform)
    assert not (tmp_path / "data/data").exists()


@pytest.mark.parametrize(("member", "cell"), [("top", b"short"), ("state", [0.5]), ("state", [0.5, None])])
def test_cells_that_do_not_fit_are_refused_and_verify_finds_stored_ones(tmp_path, monkeypatch, member, cell):
    rows = rb.to_transitions(robot())
    obs = rows["obs"].to_pylist()
    obs[4][member] = cell
    bad = from_transitions(rows.set_column(2, "obs", pa.array(obs, rows["obs"].type)))
    with pytest.raises(DataError, match="episode b, step 1, column 'obs': a cell of"):
        rb.write(bad, tmp_path)
    with monkeypatch.context() as patch:  # As the first release did.
        patch.setattr(writer, "check_cells", lambda batch: None)
        rb.write(bad, tmp_path, images="raw")
    (problem,) = rb.verify(tmp_path)["problems"]
    assert "episode b, step 1" in problem and "`rollbeam delete`" in problem
    rb.delete(tmp_path, "eps_id = 'b'", yes=True)
    assert rb.verify(tmp_path)["ok"]
