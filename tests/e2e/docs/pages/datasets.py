"""The pages on making episodes and reading datasets without Beam."""

import json
import re
from pathlib import Path

import duckdb
import gymnasium as gym
import numpy as np
import polars
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from tests.e2e.docs import inputs
from tests.e2e.docs.expectations import after, before
from tests.e2e.docs.outcomes import answer, discounted_return, verified
from tests.support.cli import data_files, stored_rows
from tests.support.upkeep import as_steps, episode, our_steps, write_log


@before("docs/api.md")
def arrays_of_an_episode(scratch):
    scratch.names.update(rb=rb, observations=np.zeros((4, 2)), actions=np.array([0, 1, 0]))
    scratch.names.update(rewards=np.ones(3), log_probabilities=np.log([0.5] * 3))


@after("docs/api.md", "rb.record")
def the_estimate_is_near_the_policys_real_return(scratch):
    rb.record("CartPole-v1", "real", policy=scratch.names["mostly_right"], episodes=4000, seed=1)
    assert float(scratch.out) == pytest.approx(discounted_return("real", 0.99), rel=0.05)


@after("docs/api.md", "from_arrays")
def the_episode_is_whole(scratch):
    episode = scratch.names["episode"]
    assert episode.whole.tolist() == episode.terminated.tolist() == [True]
    assert len(episode.column("action_logp")) == len(episode.new_obs) == episode.num_steps == 3


@before("docs/loading.md")
def a_dataset_to_load(scratch):
    inputs.recording("data/cartpole", episodes=50)
    obs = {"state": np.array([[1, 7], [5, 7], [9, 7]], np.float32)}
    rb.write(rb.Episodes.from_arrays(obs=obs, actions=[0, 1], rewards=None, terminated=True), "data/robot")
    scratch.names.update(rb=rb, np=np, duckdb=duckdb, polars=polars)


@after("docs/loading.md", "dataset.episodes()")
def the_printed_returns_are_the_stored_ones(scratch):
    stored = stored_rows("data/cartpole").to_pandas().groupby("eps_id").rewards.sum().to_dict()
    scratch.returns = {name: float(sum_) for name, sum_ in re.findall(r"(\S+) (\S+) True", scratch.out)}
    assert scratch.returns.items() < stored.items() and len(scratch.returns) > 30
    assert "(256, 4)" in scratch.out


@after("docs/loading.md", "DataLoader(steps")
def three_steps_are_summed(scratch):
    assert "torch.Size([256])" in scratch.out and f"{0.99**3:.4f}" in scratch.out


@after("docs/loading.md", "windows.sample")
def windows_have_an_axis_for_their_steps(scratch):
    assert scratch.out == "(32, 16, 4) (32, 16) (32, 16)\n(32, 4) (32, 50) (32, 50)\n"


@after("docs/loading.md", "robot.statistics(")
def a_joint_that_never_moves_is_zero(scratch):
    normalised = scratch.names["normalised"]
    assert normalised.dtype == np.float32 and np.unique(normalised, axis=0).tolist() == [[-1, 0], [1, 0]]


@after("docs/loading.md", "duckdb.sql")
def both_engines_see_the_selection(scratch):
    query = eval(scratch.text.splitlines()[0], scratch.names)
    assert dict(query.fetchall()) == scratch.returns
    assert scratch.value["rewards"].sum() == sum(scratch.returns.values())


HOURS = [episode("a", 2, "alice"), episode("b", 3, "bob"), episode("c", 4, "alice")]


@before("docs/maintenance.md")
def three_hours_of_logs(scratch):
    scratch.names.update(rb=rb)
    for hour, steps in enumerate(HOURS):
        write_log(Path(f"logs/{hour}.csv"), steps)
        answer("convert", "logs", "data/logs")


@after("docs/maintenance.md", "rollbeam delete")
def only_bob_is_left(scratch):
    assert our_steps("data/logs") == HOURS[1]


@after("docs/maintenance.md", "rollbeam history")
def five_versions_are_listed(scratch):
    assert [line.split()[4] for line in scratch.out.splitlines()[1:]] == ["2", "5", "9", "9", "3"]


@after("docs/maintenance.md", "version=2")
@after("docs/maintenance.md", "rollbeam restore")
def it_has_the_first_two_hours(scratch):
    dataset = rb.open_dataset("data/logs") if "restore" in scratch.text else scratch.names["earlier"]
    assert as_steps(dataset.to_arrow().read_all()) == HOURS[0] + HOURS[1]


@before("docs/editing.md")
def a_robots_episode(scratch):
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    steps = {"actions": [0, 1], "rewards": [10, 20], "terminated": True}
    for name in ("good", "bad"):
        rb.write(
            rb.Episodes.from_arrays(obs={"top": images, "wrist": images}, ids=name, **steps), "data/robot"
        )
    scratch.names.update(rb=rb, np=np, images=images, good_ids=["good"])


@after("docs/editing.md", "transform=label")
def only_the_good_episode_is_rewarded(scratch):
    good, bad = map(rb.open_dataset("data/labelled").episode, ("good", "bad"))
    assert (good.rewards.tolist(), good.column("success").tolist()) == ([0, 1], [True, True])
    assert (bad.rewards.tolist(), bad.column("success").tolist()) == ([0, 0], [False, False])


@after("docs/editing.md", "transform=edit")
def the_copy_is_edited(scratch):
    edited = rb.open_dataset("data/small").episode("good")
    assert edited.rewards.tolist() == [1, 2] and list(edited.obs) == ["top"]
    assert np.array_equal(edited.new_obs["top"], scratch.names["images"][1:, ::2, ::2])


@before("docs/live-recording.md")
def live_names(scratch):
    scratch.names.update(rb=rb, gym=gym)


@after("docs/live-recording.md", "add_outputs")
def the_step_has_its_output(scratch):
    assert set(stored_rows("data/live")["action_logp"].to_pylist()) == {-0.69}


@before("docs/dataset-format.md")
def a_dataset_of_images(scratch):
    inputs.recording("data/steps", env="tests.support.envs:image", episodes=1)
    rb.convert("data/steps", "data/images", images="raw")
    file = pq.ParquetFile(data_files("data/images")[0])
    space = json.loads(file.metadata.metadata[b"rollbeam"])["spaces"]["obs"]
    scratch.names.update(numpy=np, cell=file.read()["obs"][0].as_py(), space=space)


@after("docs/dataset-format.md", "DATASET/_commits/")
def those_are_a_datasets_folders(scratch):
    inputs.step_log("logs/day1.csv")
    with open("logs/day1.csv", "a") as log:
        log.write("40,0,[0],damaged\n")
    answer("convert", "logs", "data/logs", "--on-error=skip")
    answer("delete", "data/logs", "--where=eps_id = '3'", "--yes")
    verified("data/logs")
    assert set(re.findall(r"DATASET/(\w+)/", scratch.text)) == {p.name for p in Path("data/logs").iterdir()}


@after("docs/dataset-format.md", "--images raw")
def plain_readers_see_the_pixels(scratch):
    (episode,) = rb.open_dataset("data/steps").episodes()
    assert pq.read_table("data/plain/data")["obs"].to_pylist() == [each.tobytes() for each in episode.obs]


@after("docs/dataset-format.md", "frombuffer")
def the_cell_is_the_first_frame(scratch):
    (first,) = rb.open_dataset("data/images").episodes()
    assert np.array_equal(scratch.value, first.obs[0])
