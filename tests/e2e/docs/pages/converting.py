"""The pages on converting, selecting, exporting and storage, and those on each format."""

import importlib
import json
import os
import re
import shutil
import time
import tomllib
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from rollbeam.formats import Format
from tests.e2e.docs import inputs
from tests.e2e.docs.expectations import after, before
from tests.e2e.docs.outcomes import answer, figures, verified
from tests.support import array_files, lerobot_exports, lerobot_files, rlds_files, rllib_files
from tests.support.cli import PROJECT, stored_rows


def rllib_output(folder):
    steps = inputs.cartpole_steps()
    columns = {name: [step[name] for step in steps] for name in steps[0]}
    packed = {name: list(map(rllib_files.pack, columns[name])) for name in ("obs", "new_obs")}
    rllib_files.write_rows(folder, 1, 1, columns | packed)
    return steps


def column(dataset, name):
    return stored_rows(dataset)[name].to_pylist()


@before("docs/converting.md")
def logs_of_which_one_is_fresh(scratch):
    scratch.steps = rllib_output("s3/bucket/rllib-output")
    for path in ("logs/day1.csv", "var/log/agent/day1.csv"):
        inputs.step_log(path)
        os.utime(path, (time.time() - 86400,) * 2)
    shutil.copy("logs/day1.csv", "var/log/agent/day2.csv")
    scratch.log = open("var/log/agent/day2.csv", "a")  # noqa: SIM115  The logger still has it open.
    print("40,0,", end="", file=scratch.log, flush=True)


@after("docs/converting.md", "convert logs/")
@after("docs/tables.md", "convert logs/")
def each_episode_has_its_rewards(scratch):
    rows = stored_rows(scratch.text.split()[3]).to_pylist()
    assert sorted((int(row["eps_id"]), row["t"], row["rewards"]) for row in rows) == [
        (n, t, 2 * n) for n in range(40) for t in range(3)
    ]


@after("docs/converting.md", "s3://bucket/rllib-output")
@after("docs/rllib.md", "convert rllib-output")
@after("docs/storage.md", "convert s3://logs/rllib")
def every_step_arrives(scratch):
    logged = sorted(step["obs"].tolist() for step in scratch.steps)
    assert sorted(column(scratch.text.split()[3], "obs")) == logged


@after("docs/converting.md", "/var/log/agent")
def the_longer_copy_adds_nothing_and_its_unfinished_line_waits(scratch):
    scratch.log.close()
    assert verified("s3/bucket/dataset")["steps"] == 120


@before("docs/rllib.md")
def rllib_inputs(scratch):
    scratch.steps = rllib_output("rllib-output")


@after("docs/rllib.md", "inspect rllib-output")
def every_step_is_counted(scratch):
    assert figures("steps", scratch.out) == [len(scratch.steps)]


@after("docs/rllib.md", "--to rllib-rows")
def the_settings_are_printed(scratch):
    assert "config.offline_data(" in scratch.out
    assert pq.read_table("exports/rows").num_rows == len(scratch.steps)


@before("docs/tables.md")
def tables(scratch):
    inputs.step_log("logs/day1.csv")
    steps = [
        {"episode": 0, "x": t, "y": 1, "speed_10": 3, "speed_9": 2, "command": t, "reward": 1, "done": t == 1}
        for t in range(2)
    ]
    inputs.table("steps.csv.gz", steps)
    rng = np.random.default_rng(0)
    shown = [
        {"item_id": n % 34, "click": int(rng.random() < 0.3), "propensity_score": rng.choice([0.02, 0.05])}
        for n in range(1000)
    ]
    scratch.shown = inputs.table("men.csv.gz", shown)


@after("docs/tables.md", "speed_*")
def the_mapped_columns_form_a_vector(scratch):
    assert column("data/steps", "obs") == [[0, 1, 2, 3], [1, 1, 2, 3]]
    assert column("data/steps", "terminateds") == [False, True]


@after("docs/tables.md", "> uniform.json")
def the_table_is_uniform(scratch):
    assert json.loads(Path("uniform.json").read_text()) == {"probs": [1 / 34] * 34}


@after("docs/tables.md", "men.csv.gz")
def clicks_get_the_inverse_propensity_estimate(scratch):
    expected = np.mean([row["click"] / 34 / row["propensity_score"] for row in scratch.shown])
    assert figures("IS", scratch.out) == pytest.approx([expected], abs=1e-3)


@before("docs/selecting.md")
def selecting_inputs(scratch):
    inputs.step_log("logs/all.csv")
    answer("convert", "logs", "data/logs")
    inputs.cartpole_policies(new=0.1, medium=1, expert=30)
    scratch.rewrites.append(("--episodes 500", "--episodes 20"))  # An expert's episodes are long.


@after("docs/selecting.md", "INTERVAL 7 DAY")
def a_week_is_seven_episodes(scratch):
    assert figures("Episodes:", scratch.out) == [7]


@after("docs/selecting.md", "return > 100")
def most_of_the_good_experts_are_kept(scratch):
    kept, good = set(map(int, column("data/train", "eps_id"))), set(range(17, 40, 2))
    assert kept <= good and len(kept) > len(good) / 2


@after("docs/selecting.md", "data/expert data/mixture")
def the_mixture_has_both_recordings(scratch):
    both = column("data/medium", "obs") + column("data/expert", "obs")
    assert sorted(column("data/mixture", "obs")) == sorted(both)


@after("docs/selecting.md", "--by kind")
def the_mixture_shows_both_kinds(scratch):
    assert figures("medium", scratch.out) == figures("expert", scratch.out) == [20]


@before("docs/exporting.md")
def exporting_inputs(scratch):
    inputs.recording("data/cartpole", episodes=20)
    inputs.step_log("logs/day1.csv", end="done")
    scratch.give_episodes("data/cartpole")


@after("docs/exporting.md", "--to minari")
def minari_gets_every_step(scratch):
    with h5py.File(".minari/datasets/cartpole-v0/data/main_data.hdf5") as file:
        lengths = sorted(len(episode["rewards"]) for episode in file.values())
    assert lengths == sorted(Counter(column("data/cartpole", "eps_id")).values())


@after("docs/exporting.md", "--to d4rl")
def done_becomes_a_terminal(scratch):
    with h5py.File("s3/bucket/logs.hdf5") as file:
        assert file["terminals"][:].tolist() == [False, False, True] * 40


@after("docs/exporting.md", "rb.WriteEpisodes")
def the_export_reads_back(scratch):
    scratch.pipeline.run().wait_until_finish()
    assert answer("inspect", "gs/bucket/episodes")["steps"] == verified("data/cartpole")["steps"]


@after("docs/exporting.md", "Read it in RLlib")
def the_command_printed_that(scratch):
    assert scratch.text in scratch.printed[0]


@before("docs/storage.md")
def storage_inputs(scratch):
    inputs.recording("s3/logs/cartpole", episodes=5)
    scratch.steps = rllib_output("s3/logs/rllib")


@after("docs/storage.md", "Error: s3://")
def a_missing_bucket_gives_that_error(scratch):
    error = scratch.text.replace(f"{scratch.folder}/s3/", "s3://")
    url = re.search(r"s3://[\w/]+", error)[0]
    options = scratch.fixture("stores")("s3").arguments
    result = scratch.cli("record", "CartPole-v1", url, "--episodes=1", *options)
    assert (result.status, result.err) == (2, error)


@before("docs/formats/arrays.md")
def array_sources(scratch):
    t = np.arange(6)
    arrays = {"observations": np.ones((6, 11)), "actions": np.ones((6, 3)), "rewards": t / 2}
    array_files.write_hdf5(Path("hopper_medium-v2.hdf5"), arrays | {"terminals": t == 2, "timeouts": t == 5})
    starts = np.arange(400) % 200 == 0
    arrays = {"obs": np.ones((400, 3)), "actions": np.ones((400, 1)), "rewards": np.ones(400)}
    np.savez("expert_pendulum.npz", **arrays, episode_starts=starts, episode_returns=[200.0, 200.0])
    store = zarr.open_group("pusht.zarr", zarr_format=2)
    store["data/img"], store["data/state"], store["data/action"] = (
        np.ones((6, 4, 4, 3)),
        t[:, None],
        np.ones((6, 2)),
    )
    store["meta/episode_ends"] = np.array([2, 6])


@before("docs/formats/minari.md")
def hopper_folder(scratch):
    folder = Path(".minari/datasets/mujoco/hopper/expert-v0")
    array_files.write_minari(folder, "hdf5", [array_files.episode(3), array_files.episode(3, base=3)])


@after("docs/formats/arrays.md", "data/hopper")
@after("docs/formats/minari.md", "data/hopper")
def two_episodes_of_three_steps(scratch):
    assert column("data/hopper", "t") == [0, 1, 2] * 2


@after("docs/formats/arrays.md", "--time-limit")
def the_limit_truncates(scratch):
    assert sum(column("data/pendulum", "truncateds")) == 2


@after("docs/formats/arrays.md", "pusht.zarr")
def the_mapped_arrays_form_a_dict(scratch):
    assert [(sorted(obs), obs["state"]) for obs in column("data/pusht", "obs")] == [
        (["img", "state"], [t]) for t in range(6)
    ]


@after("docs/layouts.md", "> resets.csv")
def the_log_has_three_rows(scratch):
    assert len(Path("resets.csv").read_text().splitlines()) == 4


@after("docs/layouts.md", "> episodes.jsonl")
def the_line_is_json(scratch):
    assert json.loads(Path("episodes.jsonl").read_text())["actions"] == [1, 0]


@after("docs/layouts.md", "data/resets")
def each_action_has_the_observation_before_it(scratch):
    assert [column("data/resets", name) for name in ("obs", "actions", "new_obs")] == [
        [10, 11],
        [1, 0],
        [11, 12],
    ]


@after("docs/layouts.md", "data/episodes")
def the_lists_are_steps(scratch):
    assert (column("data/episodes", "new_obs"), column("data/episodes", "task")) == (
        [[0, 1], [0, 2]],
        ["lift"] * 2,
    )


@before("docs/formats/lerobot.md")
def pusht(scratch):
    lerobot_files.write_v2(Path("pusht"), [lerobot_files.frames(n, 4) for n in range(2)], video="libx264")


@after("docs/formats/lerobot.md", "data/pusht")
def frames_are_kept_unless_declined(scratch):
    with_frames = column("data/pusht", "obs")
    assert [len(obs) for obs in with_frames] == [2] * 8  # A state and an image, for each of the frames.


@after("docs/formats/lerobot.md", "--no-videos")
def only_the_states_are_left(scratch):
    with_frames = column("data/pusht", "obs")
    assert sorted(obs["state"] for obs in with_frames) == sorted(column("data/pusht-states", "obs"))


@after("docs/formats/lerobot.md", "exports/pusht")
def the_export_has_the_sources_rate_and_frames(scratch):
    info = lerobot_exports.info_of(Path("exports/pusht"))
    assert (info["fps"], info["total_frames"]) == (lerobot_files.FPS, 8)


@after("docs/formats/lerobot.md", "exports/swing")
def the_recording_has_its_rate_and_task(scratch):
    assert lerobot_exports.info_of(Path("exports/swing"))["fps"] == 20
    assert lerobot_exports.tasks_of(Path("exports/swing")) == {0: "swing up"}


@before("docs/formats/rlds.md")
def bridge(scratch):
    splits = {"train": [[rlds_files.episode(3)], [rlds_files.episode(4)]], "test": [[rlds_files.episode(5)]]}
    rlds_files.write_rlds(Path("bridge/1.0.0"), splits)


@after("docs/formats/rlds.md", "data/train")
def one_split(scratch):
    assert column("data/train", "split") == ["train"] * 5


@after("docs/formats/rlds.md", "--to rlds")
def the_export_keeps_the_splits(scratch):
    for split, steps in (("train", 5), ("test", 4)):
        shard = f"exports/bridge/bridge/1.0.0/bridge-{split}.tfrecord-00000-of-00001"
        assert answer("inspect", shard)["steps"] == steps


@after("docs/formats/rlds.md", "1.0.0 data/bridge")
def every_split(scratch):
    assert sorted(column("data/bridge", "split")) == ["test"] * 4 + ["train"] * 5


@after("docs/formats/plugins.md", "entry-points")
def the_entry_point_is_the_example_packages(scratch):
    package, points = PROJECT / "examples/format_plugin", scratch.value["project"]["entry-points"]
    assert points == tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"]
    scratch.patch.syspath_prepend(package)
    module, name = points["rollbeam.formats"]["walks"].split(":")
    assert issubclass(getattr(importlib.import_module(module), name), Format)
