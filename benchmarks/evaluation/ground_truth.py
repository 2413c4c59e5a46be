"""Evaluates ten checkpoints of a training run from its own logs, beside their real returns and two peers.

python -m benchmarks.evaluation.ground_truth [PART...] runs some parts, and keeps the others' last results.
A part is TASK.SEED, or TASK.SEED.STAGE for one of truth, ours, linear, d3rlpy and scope_rl.
"""

import contextlib
import functools
import io
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from rollbeam.cli.main import run
from tests.support.cli import PROJECT, stored_rows
from tests.support.peers import open_peer, peer_python

RESULTS = PROJECT / "build" / "benchmarks" / "ground_truth"
CHART = PROJECT / "docs" / "images" / "ground-truth.png"
GAMMA, CHECKPOINTS, FRESH_EPISODES = 0.99, 10, 1500
# Each run ends about when its discounted return stops rising. Later checkpoints of CartPole would all tie.
TASKS = {"cartpole": ("CartPole-v1", 40_000), "pendulum": ("Pendulum-v1", 200_000)}
SEED = 2  # Rules and settings were chosen on seeds 0 and 1.


def rollbeam(*arguments):
    """The command line, in this process so that its imports are paid for once."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = run([*map(str, arguments), "--json"])
    if status:
        raise SystemExit(f"rollbeam {arguments[0]} ended with status {status}.")
    return json.loads(output.getvalue())


def checkpoints(folder):
    return sorted((folder / "run").glob("step-*.onnx"))[-CHECKPOINTS:]


def truth(task, seed, folder):
    """Trains afresh, then plays each checkpoint."""
    env, steps = TASKS[task]
    shutil.rmtree(folder, ignore_errors=True)
    where = "--checkpoints", folder / "run", "--record", folder / "logs"
    rollbeam(
        "train", env, "--steps", steps, "--checkpoint-every", steps // CHECKPOINTS, "--seed", seed, *where
    )
    found = []
    for number, policy in enumerate(checkpoints(folder)):
        with tempfile.TemporaryDirectory() as fresh:
            amount = "--episodes", FRESH_EPISODES, "--num-envs", 100, "--seed", 1000 + number
            rollbeam("record", env, f"{fresh}/data", "--policy", policy, *amount)
            rows = stored_rows(f"{fresh}/data")
        episode = rows["eps_id"].combine_chunks().dictionary_encode().indices.to_numpy()
        returns = np.bincount(episode, rows["rewards"].to_numpy() * GAMMA ** rows["t"].to_numpy())
        found.append(
            {"policy": policy.name, "value": returns.mean(), "error": returns.std() / len(returns) ** 0.5}
        )
    return found


def ours(task, seed, folder, estimators="all"):
    policies = [word for policy in checkpoints(folder) for word in ("--policy", policy)]
    started = time.process_time()
    result = rollbeam("evaluate", folder / "logs", *policies, "--gamma", GAMMA, "--estimators", estimators)
    return {"seconds": time.process_time() - started, "result": result}


def by_peer(script, task, seed, folder):
    """It gets as many CPU seconds for its updates as the whole of `evaluate` took."""
    rows = stored_rows(folder / "logs")
    columns = {name: rows[name].to_numpy() for name in ("t", "rewards")}
    for name in ("obs", "actions", "new_obs"):
        column = rows[name].combine_chunks()
        columns[name] = np.array(column.flatten() if hasattr(column, "values") else column).reshape(
            len(rows), -1
        )
    columns["ends"] = pc.or_(rows["terminateds"], rows["truncateds"]).to_numpy()
    np.savez(folder / "logs.npz", **columns)
    weights = [policy.with_suffix(".state.npz") for policy in checkpoints(folder)]
    seconds = read(folder, "ours")["seconds"] / len(weights)
    with open_peer(peer_python(".venv-d3rlpy")) as peer:
        return peer(
            Path(__file__).with_name(script), folder / "logs.npz", GAMMA, seconds, *weights, timeout=3600
        )


STAGES = {
    "truth": truth,
    "ours": ours,
    "linear": functools.partial(ours, estimators="lstd"),
    "d3rlpy": functools.partial(by_peer, "d3rlpy_fqe.py"),
    "scope_rl": functools.partial(by_peer, "scope_rl_marginal.py"),
}


def read(folder, stage):
    path = folder / f"{stage}.json"
    return json.loads(path.read_text()) if path.exists() else None


def estimates(folder):
    """By name, one value for each checkpoint. It is NaN where there is none."""
    found = {}
    if evaluated := read(folder, "ours"):
        policies = evaluated["result"]["policies"]
        chosen = [policy["estimates"].get(policy["verdict"]["estimator"], {}) for policy in policies]
        found["recommended"] = [entry.get("value") for entry in chosen]
        for name in policies[0]["estimates"]:
            found[name] = [policy["estimates"][name]["value"] for policy in policies]
    if peer := read(folder, "d3rlpy"):
        found["d3rlpy"] = peer["values"]
    found |= read(folder, "scope_rl") or {}
    return {name: np.array(values, float) for name, values in found.items()}


def summarise(folder):
    real = np.array([entry["value"] for entry in read(folder, "truth")])
    error = max(entry["error"] for entry in read(folder, "truth"))
    print(f"{folder.name}: real returns {np.round(real, 1).tolist()}, standard error up to {error:.2g}")
    if evaluated := read(folder, "ours"):
        chosen = [policy["verdict"]["estimator"] for policy in evaluated["result"]["policies"]]
        print(f"  {evaluated['seconds']:.0f} CPU seconds; recommended: {chosen}")
        held = [
            (entry := policy["estimates"][key])["low"] <= value <= entry["high"]
            for policy, key, value in zip(evaluated["result"]["policies"], chosen, real, strict=True)
            if policy["verdict"]["status"] == "usable"
        ]
        print(f"  {len(held)} are usable, and {sum(held)} of those hold the real return")
    if linear := read(folder, "linear"):
        print(f"  LSTD alone takes {linear['seconds']:.0f} CPU seconds")
    for name, values in (found := estimates(folder)).items():
        given = np.isfinite(values)
        line = f"  {name:24} answers {given.sum():2}"
        if given.sum() > 2:
            errors = np.abs(values - real)[given]
            line += f"  Spearman {spearmanr(values[given], real[given]).statistic:5.2f}"
            line += f"  error: mean {errors.mean():.3g}, largest {errors.max():.3g}"
        print(line)
    errors = {
        name: np.nanmean(np.abs(values - real))
        for name, values in found.items()
        if name == "recommended" or name.startswith(("d3rlpy", "SCOPE"))
    }
    return min(errors, key=errors.get, default="recommended") == "recommended"


def draw(folders):
    figure = Figure(figsize=(3 * len(folders), 3.2), layout="constrained")
    marks = {
        "recommended": ("Rollbeam, recommended", "o"),
        "SCOPE-RL best_dice SNIS": ("SCOPE-RL, BestDICE", "+"),
        "d3rlpy": ("d3rlpy FQE", "x"),
    }
    for axes, folder in zip(figure.subplots(1, len(folders), squeeze=False)[0], folders, strict=True):
        real, found = [entry["value"] for entry in read(folder, "truth")], estimates(folder)
        axes.axline((real[0], real[0]), slope=1, color="0.7", linewidth=1)
        for position, (name, (label, marker)) in enumerate(marks.items()):
            if name in found:
                axes.plot(real, found[name], marker, color=f"C{position}", label=label, fillstyle="none")
        task, seed = folder.name.split(".")
        axes.set(title=f"{TASKS[task][0]}, seed {seed}", xlabel="Real discounted return")
    figure.axes[0].set_ylabel("Estimate")
    max(figure.axes, key=lambda axes: len(axes.lines)).legend(fontsize="small", frameon=False)
    figure.savefig(CHART, dpi=90)


def main(parts):
    for part in parts:
        task, seed, *stages = part.split(".")
        folder = RESULTS / f"{task}.{seed}"
        for stage in stages or STAGES:
            result = STAGES[stage](task, int(seed), folder)
            (folder / f"{stage}.json").write_text(json.dumps(result))
    folders = sorted(path.parent for path in RESULTS.glob("*/truth.json"))
    behind = [folder.name for folder in folders if not summarise(folder)]
    if evaluated := [folder for folder in folders if read(folder, "ours")]:
        draw(evaluated)
    if behind:
        raise SystemExit(f"A peer has the least error on {', '.join(behind)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or [f"{task}.{SEED}" for task in TASKS])
