import json
import shutil

import pytest

import rollbeam as rb
from tests.support import envs
from tests.support.cli import PROJECT
from tests.support.servers import Store
from tests.support.upkeep import everything_in

SECRETS = {
    "url": "https://ann:hunter2@sim.example/run",
    "headers": {"Cookie": "id=hunter2"},
    "flags": ["--pass", "hunter2"],
    "pwd": "hunter2",
}


def remote(**ignored):
    return envs.countdown()


def holders(folder):
    stored = everything_in(Store("local", "", str(folder), {}, {}))
    return [path for path, data in stored.items() if b"hunter2" in data or b"aHVudGVyMg" in data]


@pytest.mark.parametrize("to", ["transitions", "jsonl"])
def test_no_text_of_an_environments_arguments_is_stored(tmp_path, to):
    kwargs = SECRETS | {"raw": b"hunter2", "path": tmp_path / "hunter2", "size": 3}
    rb.record(remote, tmp_path / "data", episodes=2, seed=0, env_kwargs=kwargs, to=to)
    assert holders(tmp_path) == []
    if to == "transitions":
        stored = rb.inspect(tmp_path / "data")["origins"][0]["origin"]["env_kwargs"]
        assert (stored["size"], stored["flags"]) == (3, ["***", "***"])


def test_gymnasiums_own_environments_keep_theirs(tmp_path):
    rb.record("FrozenLake-v1", tmp_path, episodes=2, seed=0, env_kwargs={"map_name": "8x8"})
    assert rb.inspect(tmp_path)["origins"][0]["origin"]["env_kwargs"] == {"map_name": "8x8"}


def test_what_version_1_stored_is_neither_shown_nor_copied_and_goes_with_its_commit(tmp_path):
    data = shutil.copytree(PROJECT / "tests/release/v1/recorded", tmp_path / "old")
    (path,) = (data / "_commits").glob("0*.json")
    commit, leaky = json.loads(path.read_text()), {"env": "sim:remote", "env_kwargs": SECRETS}
    path.write_text(json.dumps(commit | {"origin": commit["origin"] | leaky | {"from": [leaky]}}))
    rb.convert(data, tmp_path / "copy"), rb.compact(data)
    assert "hunter2" not in repr([rb.inspect(data), rb.history(data)]) and holders(tmp_path) == [str(path)]
    rb.clean(data, keep_versions=0)
    assert holders(tmp_path) == []
