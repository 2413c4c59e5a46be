import json
import shutil

import pytest

import rollbeam as rb
from tests.release import contents
from tests.release.write import play
from tests.support.cli import PROJECT, stored_rows
from tests.support.peers import open_peer, peer_python

pytestmark = pytest.mark.peers


def test_spark_reads_default_files_and_those_of_version_1_once_compacted(tmp_path):
    recorded, old, spaces = (tmp_path / name for name in ("recorded", "old", "spaces"))
    rb.record("Pendulum-v1", recorded, episodes=20, seed=0)
    rb.compact(shutil.copytree(PROJECT / "tests/release/v1/recorded", old))
    with rb.RecordEpisodes(contents.EverySpace(), tmp_path / "all") as env:
        play(env)
    for each, images in ((spaces, "raw"), (encoded := tmp_path / "encoded", "auto")):
        rb.convert(tmp_path / "all", each, drop=["obs.half"], images=images)  # Spark has no type for float16.
    with open_peer(peer_python(".venv-spark")) as run:
        found = run("spark_read.py", *(each / "data" for each in (recorded, old, spaces, encoded)))
    for each in (recorded, old, spaces):
        assert found[str(each / "data")] == json.loads(
            json.dumps(stored_rows(each).to_pylist(), default=list)
        )
    for row in (*found[str(spaces / "data")], *found[str(encoded / "data")]):
        del row["obs"]["image"], row["new_obs"]["image"]
    assert found[str(encoded / "data")] == found[str(spaces / "data")]
