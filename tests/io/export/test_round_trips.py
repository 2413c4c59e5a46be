"""Exports converted back by Rollbeam's own readers."""

import pytest

from tests.io.export.cases import ENVS, FORMATS, as_batch, play
from tests.support.cli import stored_rows
from tests.support.datasets import write

COLUMNS = ["t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]


@pytest.mark.parametrize("kind", ["cartpole", "image"])
@pytest.mark.parametrize("to", FORMATS)
def test_the_rows_come_back(cli, export, tmp_path, to, kind):
    env = ENVS[kind]()
    write(tmp_path / "source", [as_batch(play(env, 3), env)])
    _, path = export(tmp_path / "source", to)
    spaces = {"cartpole": "CartPole-v1", "image": "tests.io.export.cases:large_image"}[kind]
    options = ["--spaces", spaces] if to == "jsonl" else []  # JSON has no dtypes.
    assert cli("convert", path, tmp_path / "back", "--json", *options).json["episodes"] == 3
    assert stored_rows(tmp_path / "back").select(COLUMNS) == stored_rows(tmp_path / "source").select(COLUMNS)
