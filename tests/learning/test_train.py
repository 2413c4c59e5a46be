"""`rollbeam train`, with real actor processes."""

import io
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import rollbeam as rb
from rollbeam.cli.main import run
from tests.support.cli import command, environment, stored_rows
from tests.support.replay import assert_replays

SMALL = ("--set", "batch_steps=64", "--set", "batch_uses=1", "--num-envs", 2)
FAULTY = "tests.learning.envs:Faulty"


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def origin_of(cli, dataset):
    (found,) = cli("inspect", dataset, "--json").json["origins"]
    return found["origin"]


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_seeded_training_clearly_improves_on_random(cli, tmp_path):
    # With the usual buffer, the actors can get more than one checkpoint's steps ahead of the learner.
    settings = "--steps", 40_000, "--seed", 0, "--set", "buffer_batches=4"
    result = cli("train", "CartPole-v1", *settings, "--checkpoints", tmp_path, "--json").json
    assert len(result["checkpoints"]) == 11
    cli(
        "record",
        "CartPole-v1",
        tmp_path / "data",
        "--episodes",
        40,
        "--seed",
        1,
        "--policy",
        result["policy"],
    )
    assert len(stored_rows(tmp_path / "data")) / 40 > 80  # Random play lasts 22 steps.


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    arguments = ("train", "CartPole-v1", "--steps=1500", "--set=batch_steps=128", "--seed=0")
    torch.set_num_threads(1)
    assert run([*arguments, f"--checkpoints={folder}/run", f"--record={folder}/data"]) == 0
    return folder


def test_every_step_is_recorded_once_with_the_models_outputs(trained, cli):
    rows, origin = stored_rows(trained / "data"), origin_of(cli, trained / "data")
    assert 1500 <= len(rows) == logged(trained / "run")[-1]["steps"] < 1500 + 128 + 16
    assert_replays(rows, origin, may_be_open=True)
    logits = np.array(rows["action_dist_inputs"].to_pylist())
    logp = logits[np.arange(len(rows)), rows["actions"].to_numpy()] - np.logaddexp(*logits.T)
    np.testing.assert_allclose(rows["action_logp"], logp, atol=1e-6)
    assert np.std(rows["vf_preds"]) > 0
    assert len(set(rows["weights_seq_no"].to_pylist())) > 1


def test_the_log_agrees_with_the_dataset(trained):
    rows, last = stored_rows(trained / "data"), logged(trained / "run")[-1]
    lengths = rows["t"].to_numpy()[rows["terminateds"].to_numpy() | rows["truncateds"].to_numpy()] + 1
    assert last["episodes"] == len(lengths) < 100
    assert (
        last["return_mean"] == last["length_mean"] == pytest.approx(lengths.mean())
    )  # CartPole pays 1 a step.
    assert last["buffer_sampled_steps"] == 4 * last["buffer_added_steps"] == 4 * last["writer_rows_written"]
    assert last["buffer_dropped_steps"] == last["non_finite_gradients"] == 0
    assert last["staleness"] > 0


def test_a_checkpoint_plays_and_scores_without_torch(trained, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['onnx'] = None\n"
        "from rollbeam.cli.main import run\n"
        "policy, data = sys.argv[1:]\n"
        "assert not run(['record', 'CartPole-v1', data, '--episodes=10', '--seed=1', '--policy', policy])\n"
        "assert not run(['evaluate', data, '--policy', policy, '--estimators=is', '--json'])"
    )
    arguments = [sys.executable, "-c", script, trained / "run" / "final.onnx", tmp_path / "played"]
    output = subprocess.run(arguments, capture_output=True, text=True, env=environment(), check=True).stdout
    estimate = json.loads(output.splitlines()[-1])["policies"][0]["estimates"]["is"]["value"]
    assert estimate == pytest.approx(len(stored_rows(tmp_path / "played")) / 10, rel=1e-5)


def test_run_again_it_does_nothing(trained, cli):
    before = {path: path.read_bytes() for path in (trained / "run").iterdir()}
    result = cli("train", "CartPole-v1", "--steps", 1500, "--checkpoints", trained / "run")
    assert (result.status, result.out[:13]) == (0, "Nothing to do")
    assert {path: path.read_bytes() for path in (trained / "run").iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Acrobot-v1"], "it holds a run on CartPole-v1"),
        (["CartPole-v1", "--seed", 5], "it holds a run with seed 0"),
        (["CartPole-v1", "--set", "lstm=true"], "trained with lstm=False, which cannot change"),
        (["CartPole-v1", "--resume", "{}/step-0000000000.onnx"], "does not go on from"),
    ],
)
def test_a_folder_holds_one_run(trained, cli, arguments, message):
    given = [str(argument).format(trained / "run") for argument in arguments]
    result = cli("train", *given, "--steps", 50000, "--checkpoints", trained / "run")
    assert result.status == 2
    assert message in result.err


def test_a_state_file_is_never_unpickled(trained, cli, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "step-0000000001.onnx").write_bytes((trained / "run" / "final.onnx").read_bytes())
    nested = io.BytesIO()
    np.savez(nested, updates=np.array([Payload()]))
    whole = (trained / "run" / "step-0000000000.state.npz").read_bytes()
    for content in (pickle.dumps(Payload()), nested.getvalue(), whole[:-100], b""):
        (tmp_path / "step-0000000001.state.npz").write_bytes(content)
        result = cli("train", "CartPole-v1", "--steps", 100, "--checkpoints", tmp_path)
        assert result.status == 1
        assert "step-0000000001.state.npz: it is damaged" in result.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_training_resumes_in_a_bucket(cli, stores, kind):
    store = stores(kind)
    common = (
        *(
            "train",
            "Pendulum-v1",
            "--checkpoints",
            f"{store.url}/run",
            "--record",
            f"{store.url}/data",
            "--json",
        ),
        *store.arguments,
    )
    first = cli(*common, "--steps", 256, *SMALL, "--set", "lstm=true", "--set", "lr=0:1e-3,1024:0").json
    second = cli(*common, "--steps", 512, "--actors", 2).json
    assert (first["steps"], first["updates"], second["seed"]) == (256, 4, first["seed"])
    assert second["updates"] == second["steps"] // 64 == 4 + second["new_steps"] // 64
    dataset = rb.open_dataset(f"{store.url}/data", storage_options=store.options)
    rows = dataset.to_arrow().read_all()
    assert len(rows) == len(rows.group_by(["eps_id", "t"]).aggregate([])) == second["steps"]
    assert {"state_out", "raw_actions", "vf_preds"} <= set(rows.column_names)
    log = store.location("run/metrics.jsonl").read_bytes()
    lines = [json.loads(line) for line in log.splitlines()]
    assert lines[0]["steps"] <= 256
    assert lines[-1]["lr"] == pytest.approx(1e-3 * (1 - second["steps"] / 1024), abs=2e-4)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("orphan", "was killed by signal 9"),
        pytest.param("hang", "gave no steps for 8 s", marks=pytest.mark.faults),
    ],
)
def test_a_lost_actor_is_restarted_and_no_row_is_repeated(cli, tmp_path, fault, told):
    kwargs = json.dumps({"fault": fault, "at": 70, "once": str(tmp_path / "pid")})
    result = cli(
        *("train", FAULTY, "--env-kwargs", kwargs, "--steps", 256, *SMALL, "--json"),
        *("--checkpoints", tmp_path / "run", "--record", tmp_path / "data"),
        *("--actor-timeout", 8 if fault == "hang" else 600),
    ).json
    assert told in result["warnings"][0]
    rows = stored_rows(tmp_path / "data")
    assert len(rows) == result["steps"] == 256
    assert len({name.split("-")[1] for name in rows["eps_id"].to_pylist()}) > 1
    assert_replays(rows, origin_of(cli, tmp_path / "data"), may_be_open=True)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("fault", "at", "kept", "message"),
    [
        ("die", 1, 0, "actor 0 was lost 3 times in a row, and last it was killed by signal 9"),
        ("raise", 70, 128, r"episode \S+, step \d+: environment \S+ raised RuntimeError: the pole snapped"),
        ("inf", 70, 192, r"episode \S+, step \d+: the observation has a NaN or an infinity"),
    ],
)
def test_a_broken_environment_fails_the_run_and_keeps_what_was_played(
    cli, tmp_path, fault, at, kept, message
):
    result = cli(
        *("train", FAULTY, "--env-kwargs", json.dumps({"fault": fault, "at": at}), "--steps", 10**6, *SMALL),
        *("--checkpoints", tmp_path / "run", "--record", tmp_path / "data"),
    )
    assert result.status == 1
    assert re.search(message, result.err)
    assert max((tmp_path / "run").glob("*.onnx")).name == f"step-{kept:010d}.onnx"
    assert not kept or len(stored_rows(tmp_path / "data")) == kept


def test_a_failed_write_fails_the_run(cli, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise rb.RollbeamError("the disk is full")

    monkeypatch.setattr("rollbeam.recording.background.deliver", refuse)
    arguments = ("--checkpoints", tmp_path / "run", "--record", tmp_path / "data")
    result = cli("train", "CartPole-v1", "--steps", 128, *SMALL, *arguments)
    assert result.status == 1
    assert "the disk is full" in result.err
    assert not (tmp_path / "run" / "final.onnx").exists()


def test_metrics_are_served_and_a_termination_saves_everything(tmp_path):
    arguments = ("--checkpoints", tmp_path / "run", "--record", tmp_path / "data", "--metrics-port", 0)
    started = command("train", "CartPole-v1", "--steps", 10**9, *arguments)
    with subprocess.Popen(started, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            address = process.stderr.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            opener, values = urllib.request.build_opener(urllib.request.ProxyHandler({})), {}
            while values.get("rollbeam_updates_total", 0) < 2:
                families = text_string_to_metric_families(opener.open(address).read().decode())
                values = {sample.name: sample.value for family in families for sample in family.samples}
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert values["rollbeam_buffer_added_steps_total"] >= 512
    assert {"rollbeam_grad_norm", "rollbeam_writer_buffered_rows"} <= values.keys()
    assert (
        max((tmp_path / "run").glob("*.onnx")).name == f"step-{len(stored_rows(tmp_path / 'data')):010d}.onnx"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPole-v1", "--set", "gama=0.9"], "no setting 'gama'. Did you mean gamma?"),
        (["CartPole-v1", "--set", "gamma=2"], "gamma=2 is not valid. Give a number from 0 to 1."),
        (["CartPole-v1", "--set", "hidden=1.5"], "Give a whole number"),
        (["CartPole-v1", "--set", "lr=9:1,3:2"], "rising timesteps"),
        (["CartPole-v1", "--actors", 0], "--actors is 0"),
        (["CartPole-v1", "--tag", "a=b"], "Add --record DATASET"),
        (["CartPole-v1", "--resume", "absent.onnx"], "it is not a checkpoint"),
        (["tests.learning.envs:Noise", "--env-kwargs", '{"kind": "text"}'], "a network cannot take"),
        (
            ["tests.learning.envs:Noise", "--env-kwargs", '{"kind": "frames"}', "--set", "batch_steps=1e6"],
            "would pass 256 MiB",
        ),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(cli, tmp_path, arguments, message):
    result = cli("train", *arguments, "--steps", 100, "--checkpoints", tmp_path / "run")
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "run").exists()
