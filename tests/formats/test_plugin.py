import json
import subprocess
import sys

from tests.support.cli import PROJECT, run_process, stored_rows


def test_an_installed_package_adds_a_format(tmp_path):
    subprocess.run(["cp", "-r", PROJECT / "examples" / "format_plugin", tmp_path / "plugin"], check=True)
    install = [sys.executable, "-m", "pip", "install", "--target", tmp_path / "site", tmp_path / "plugin"]
    subprocess.run(install, check=True, capture_output=True)
    (tmp_path / "day.walk").write_text("0 1 3\n4 x\n9 8\n")
    job = ["convert", tmp_path / "day.walk", tmp_path / "data", "--json"]
    assert "known format" in run_process(*job).err
    path = f"{PROJECT}:{tmp_path / 'site'}"
    assert run_process(*job, "--on-error", "skip", PYTHONPATH=path).json["skipped"] == 1
    assert stored_rows(tmp_path / "data")["actions"].to_pylist() == [1, 2, -1]
    (listed,) = (tmp_path / "data" / "_skipped").iterdir()
    assert "day.walk, line 2" in json.loads(listed.read_text())["problem"]
