import json
import os
import pty
import subprocess
import sys

import pytest

from rollbeam.pipelines.executors import local
from tests.support.cli import command, data_files, environment, run_process, stored_rows
from tests.support.replay import assert_replays

ENVS = [
    "CartPole-v1",
    "Pendulum-v1",
    "FrozenLake-v1",
    "Blackjack-v1",
    "tests.support.envs:nested",
    "tests.support.envs:image",
]


@pytest.mark.parametrize("env", ENVS)
def test_the_dataset_replays_bit_for_bit(cli, tmp_path, env):
    summary = cli(
        "record", env, tmp_path, "--episodes", 12, "--seed", 3, "--max-rows-per-file", 150, "--json"
    ).json
    found, rows = cli("inspect", tmp_path, "--json").json, stored_rows(tmp_path)
    assert_replays(rows, found["origins"][0]["origin"])
    truth = {
        "episodes": 12,
        "steps": len(rows),
        "terminated": sum(rows["terminateds"].to_pylist()),
        "truncated": sum(rows["truncateds"].to_pylist()),
        "reward_sum": pytest.approx(sum(rows["rewards"].to_pylist())),
        "files": len(data_files(tmp_path)),
        "bytes": sum(path.stat().st_size for path in data_files(tmp_path)),
    }
    assert {key: found[key] for key in truth} == truth == {key: summary[key] for key in truth}


def test_workers_rounds_and_runners_give_the_same_rows(cli, tmp_path, monkeypatch):
    job = ["--episodes", 2500, "--seed", 1]
    cli("record", "CartPole-v1", tmp_path / "one", *job)
    cli("record", "CartPole-v1", tmp_path / "bundles", *job, "--", "--runner=BundleBasedDirectRunner")
    cli("record", "CartPole-v1", tmp_path / "two", *job, "--workers", 2)
    monkeypatch.setattr(local, "ROUND_SECONDS", 0)
    cli("record", "CartPole-v1", tmp_path / "rounds", *job)
    assert cli("inspect", tmp_path / "rounds", "--json").json["commits"] > 2
    for name in ("two", "bundles", "rounds"):
        assert stored_rows(tmp_path / name) == stored_rows(tmp_path / "one"), name


def test_running_again_adds_nothing_but_another_policy_does(cli, tmp_path):
    (tmp_path / "table.json").write_text(json.dumps({"probs": [[0.25] * 4] * 16}))
    job = ["record", "FrozenLake-v1", tmp_path / "data", "--episodes", 5, "--seed", 1]
    assert "Wrote 5 episodes" in cli(*job).out
    assert "already holds" in cli(*job).out
    assert cli(*job, "--policy", tmp_path / "table.json", "--tag", "kind=table").status == 0
    rows = stored_rows(tmp_path / "data")
    assert len(set(rows["eps_id"].to_pylist())) == 10 and set(rows["kind"].to_pylist()) == {None, "table"}


def test_a_drawn_seed_is_printed_and_repeats_the_run(cli, tmp_path):
    result = cli("record", "Blackjack-v1", tmp_path / "a", "--steps", 50, "--json")
    assert f"--seed {result.json['seed']}" in result.err and 50 <= result.json["steps"] < 60
    cli("record", "Blackjack-v1", tmp_path / "b", "--steps", 50, "--seed", result.json["seed"])
    assert stored_rows(tmp_path / "a") == stored_rows(tmp_path / "b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1", "--episodes", 1], "CartPole"),
        (["tests.support.envs:graph", "--episodes", 1], "Graph"),
        (["CartPole-v1"], "either --episodes or --steps"),
        (["CartPole-v1", "--episodes", 0], "1 or more"),
        (["CartPole-v1", "--episodes", "many"], "--help"),
        (["CartPole-v1", "--episodes", 1, "--colour"], "--help"),
        (["CartPole-v1", "--episodes", 1, "--policy", "absent.onnx"], "absent.onnx"),
        (["CartPole-v1", "--episodes", 1, "--policy", "no.such:thing"], "no.such"),
        (["CartPole-v1", "--episodes", 1, "--env-kwargs", "{a}"], "not JSON"),
        (["CartPole-v1", "--episodes", 1, "--layout", "tiny"], "full or compact"),
        (["CartPole-v1", "--episodes", 1, "--compress", "obs=zip"], "zstd"),
        (["CartPole-v1", "--episodes", 1, "--compress", "obs=zstd:99"], "level"),
        (["CartPole-v1", "--episodes", 1, "--seed", 1, "--compress", "ob=zstd"], "no such column"),
        (["CartPole-v1", "--episodes", 1, "--max-file-size", "big"], "64MB"),
        (["CartPole-v1", "--episodes", 1, "--max-rows-per-file", 0], "at least 1"),
        (["CartPole-v1", "--episodes", 1, "--tag", "obs=1"], "another name"),
        (["CartPole-v1", "--episodes", 1, "--workers", 0], "1 or more"),
        (["CartPole-v1", "--episodes", 1, "--", "--runner=NoSuchRunner"], "NoSuchRunner"),
        (["CartPole-v1", "--episodes", 1, "--", "--max-rows-per-file=1"], "out of the options after `--`"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    result = cli("record", arguments[0], tmp_path / "new" / "data", *arguments[1:])
    assert (result.status, result.out) == (2, "")
    assert message in result.err and result.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "destination", ["file", "file/below", ".", "/proc/data", "ftp://host/data", "s3:/bucket"]
)
def test_a_bad_destination_is_refused(cli, tmp_path, monkeypatch, destination):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("kept")
    result = cli("record", "CartPole-v1", destination, "--episodes", 1)
    assert result.status == 2 and result.err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_another_environment_cannot_be_appended(cli, tmp_path):
    cli("record", "CartPole-v1", tmp_path, "--episodes", 1)
    result = cli("record", "Pendulum-v1", tmp_path, "--episodes", 1)
    assert result.status == 2 and "type never changes" in result.err and len(data_files(tmp_path)) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_an_environment_that_raises_names_the_episode_and_step(tmp_path, workers):
    job = ["record", "tests.support.envs:failing", tmp_path / "data", "--episodes", 500, "--seed", 1]
    result = run_process(*job, "--workers", workers)
    assert result.status == 1 and result.err.count("\n") == 1, result.err
    assert "episode " in result.err and "step 3" in result.err and "while running" not in result.err
    assert not list(tmp_path.iterdir())


def test_prints_stay_out_of_json_and_two_workers_listen_on_nothing(tmp_path):
    (tmp_path / "spy.py").write_text(
        "import os, time, pathlib, gymnasium\n"
        "def env():\n"
        "    os.write(1, b'noise')\n"
        "    links = [str(fd.resolve()) for fd in pathlib.Path('/proc/self/fd').iterdir()]\n"
        "    tables = open('/proc/net/tcp').readlines()[1:] + open('/proc/net/tcp6').readlines()[1:]\n"
        "    ports = [row for row in tables if any(f'socket:[{row.split()[9]}]' in link for link in links)]\n"
        "    pathlib.Path(f'{os.getpid()}.seen').write_text(''.join(ports))\n"
        "    while len(list(pathlib.Path().glob('*.seen'))) == 2:\n"
        "        time.sleep(0.05)  # The planner and one worker: wait for the other.\n"
        "    return gymnasium.make('Pendulum-v1')\n"
    )
    job = command("record", "spy:env", "data", "--episodes", 40, "--workers", 2, "--json")
    done = subprocess.run(job, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert json.loads(done.stdout)["episodes"] == 40 and "noise" in done.stderr
    assert [path.read_text() for path in tmp_path.glob("*.seen")] == [""] * 3


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    job = command("record", "Pendulum-v1", tmp_path, "--episodes", 50)
    with subprocess.Popen(job, stdout=theirs, stderr=theirs, env=environment(TERM="xterm")):
        os.close(theirs)
        shown = b""
        while b"Wrote 50 episodes" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b" of 50 episodes" in shown


def peak_megabytes(*arguments):
    # In a small parent, since a child's peak starts from its parent's size.
    measure = (
        "import os, sys; _, status, use = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
        "print(status, use.ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", measure, *command(*arguments)], env=environment(), capture_output=True
    )
    status, kilobytes = done.stdout.split()[-2:]
    assert status == b"0", done.stderr
    return int(kilobytes) / 1000


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        pytest.param(["CartPole-v1"], 300_000, marks=pytest.mark.scale),
        (["tests.support.envs:image", "--env-kwargs", '{"size": 96, "length": 300}'], 1200),
    ],
)
def test_memory_stays_flat(tmp_path, env, steps):
    peaks = []
    for amount in (steps, 10 * steps):
        data, copy = tmp_path / f"data{amount}", tmp_path / f"copy{amount}"
        jobs = [
            ("record", *env, data, "--steps", amount),
            ("convert", data, copy),
            ("evaluate", data, "--policy", "random"),
        ]
        peaks.append([peak_megabytes(*job) for job in jobs])
    assert all(large <= 1.3 * small and large < 600 for small, large in zip(*peaks, strict=True)), peaks


@pytest.mark.parametrize(
    "code",
    [
        "import rollbeam",
        "from rollbeam.cli.main import run; assert run(['--help']) == 0 == run(['record', '--help'])",
        "from rollbeam.cli.main import run; assert run(['inspect', sys.argv[1]]) == 0",
        "import rollbeam; assert list(rollbeam.open_dataset(sys.argv[1]).transitions())",
    ],
)
def test_light_uses_load_neither_beam_nor_torch(cli, tmp_path, code):
    cli("record", "CartPole-v1", tmp_path, "--episodes", 1)
    check = f"import sys; {code}; assert not {{'apache_beam', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check, tmp_path], check=True, capture_output=True)
