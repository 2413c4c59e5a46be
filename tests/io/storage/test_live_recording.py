import itertools
import json
import subprocess
import sys

import gymnasium as gym
import pytest

import rollbeam as rb
from tests.support.cli import environment

UNCLOSED = """
import json, sys, gymnasium as gym, rollbeam as rb
env = rb.RecordEpisodes(gym.make("Pendulum-v1"), sys.argv[1], storage_options=json.loads(sys.argv[2]))
env.reset(seed=0)
for _ in range(7):
    env.step(env.action_space.sample())
"""


def recorder(store):
    return rb.RecordEpisodes(gym.make("Pendulum-v1"), store.url, storage_options=store.options)


def play(env, steps):
    env.reset(seed=0)
    return [env.step(env.action_space.sample())[1] for _ in range(steps)]


def stored_rewards(store):
    dataset = rb.open_dataset(store.url, storage_options=store.direct_options)
    return [reward for episode in dataset.episodes() for reward in episode.rewards]


def test_passing_faults_are_retried_and_counted(cloud_store, quick_retries):
    with recorder(cloud_store) as env:
        requests = itertools.count()
        cloud_store.proxy.fault = lambda *_: 503 if next(requests) in (1, 4) else None
        rewards = play(env, 9)
    assert (env.stats.retries, env.stats.rows_written) == (2, 9)
    assert stored_rewards(cloud_store) == rewards


@pytest.mark.parametrize("next_run", ["recorder", "clean"])
def test_rows_outlive_an_outage_on_local_disk(cli, cloud_store, quick_retries, next_run):
    env = recorder(cloud_store)
    cloud_store.proxy.fault = lambda *_: 503
    rewards = play(env, 9)
    with pytest.raises(rb.RollbeamError, match=cloud_store.url):
        env.close()
    cloud_store.proxy.fault = None
    if next_run == "recorder":
        recorder(cloud_store).close()
    else:
        assert cli("clean", cloud_store.url, *cloud_store.arguments, "--json").json["recovered_steps"] == 9
    assert stored_rewards(cloud_store) == rewards


def test_a_normal_exit_writes_the_tail(cloud_store):
    command = [sys.executable, "-c", UNCLOSED, cloud_store.url, json.dumps(cloud_store.options)]
    subprocess.run(command, check=True, env=environment(), timeout=120)
    assert len(stored_rewards(cloud_store)) == 7
