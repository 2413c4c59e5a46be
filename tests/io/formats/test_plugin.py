import json
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import PROJECT, run_process, stored_rows


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(PROJECT / "examples" / "format_plugin", folder / "plugin")
    install = [sys.executable, "-m", "pip", "install", "--target", folder / "site", folder / "plugin"]
    subprocess.run(install, check=True, capture_output=True)
    return folder / "site"


@pytest.mark.parametrize("released", [False, True], ids=["the example", "the first release's example"])
def test_an_installed_package_adds_a_format(site, tmp_path, released):
    site = shutil.copytree(site, tmp_path / "site")
    if released:
        shutil.copy(PROJECT / "tests/release/walks_plugin.py", site / "walks.py")
    (tmp_path / "day.walk").write_text("0 1 3\n4 x\n9 8\n")
    job = ["convert", tmp_path / "day.walk", tmp_path / "data", "--json"]
    assert "known format" in run_process(*job).err
    assert run_process(*job, "--on-error", "skip", PYTHONPATH=f"{PROJECT}:{site}").json["skipped"] == 1
    assert stored_rows(tmp_path / "data")["actions"].to_pylist() == [1, 2, -1]
    (listed,) = (tmp_path / "data" / "_skipped").iterdir()
    assert "day.walk, line 2" in json.loads(listed.read_text())["problem"]


def test_a_plugin_writes_has_options_and_yields_pieces(site, tmp_path):
    def convert(*arguments):
        return run_process("convert", *arguments, "--json", PYTHONPATH=f"{PROJECT}:{site}")

    text = " ".join(map(str, range(100, 2601))) + "\n107 105\n"
    (tmp_path / "day.walk").write_text(text)
    read = convert(tmp_path / "day.walk", tmp_path / "data", "--format-option", "origin=100").json
    rows = stored_rows(tmp_path / "data")
    assert read["episodes"] == read["terminated"] == 2
    assert rows["obs"].to_pylist() == [*range(2500), 7] and rows["t"].to_pylist() == [*range(2500), 0]
    convert(tmp_path / "data", tmp_path / "small", "--max-rows-per-file", 700)
    written = convert(tmp_path / "small", tmp_path / "out", "--to", "walks", "--format-option", "origin=100")
    assert (written.json["episodes"], written.json["steps"]) == (2, 2501)
    assert sorted((tmp_path / "out/data/all.walk").read_text().splitlines()) == text.splitlines()
    for wrong, told in (
        ("origin=x", "Give a whole number"),
        ("orign=1", "no format here has the option 'orign'"),
    ):
        refused = convert(tmp_path / "day.walk", tmp_path / "other", "--format-option", wrong)
        assert refused.status == 2 and told in refused.err


def test_a_plugins_own_error_names_the_file(site, tmp_path):
    site = shutil.copytree(site, tmp_path / "site")
    (site / "walks.py").write_text(
        (site / "walks.py").read_text().replace("except ValueError", "except OSError")
    )
    (tmp_path / "day.walk").write_text("4 x\n")
    failed = run_process("convert", tmp_path / "day.walk", tmp_path / "data", PYTHONPATH=f"{PROJECT}:{site}")
    assert failed.err.startswith(f"Error: {tmp_path}/day.walk: the plug-in walks raised ValueError")
