"""The CPU time of an evaluation with intervals and verdicts, beside the baseline revision's.

The two take turns, since a shared machine's speed drifts. Each figure is a median over the turns.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.evaluation.memory import POLICY
from benchmarks.evaluation.release import BASELINE, checked_out, finish, start
from benchmarks.peers import workloads
from benchmarks.peers.sides.ours import logged_decisions
from tests.evaluation import scenarios
from tests.evaluation.cases import MODEL, evaluate
from tests.evaluation.long_scenarios import CANDIDATES, LOGGER, inventory
from tests.evaluation.tabular import save_policy
from tests.support.cli import PROJECT

MOST = 2
IN_MEMORY = "10,000 episodes of 100 steps, in memory"


def in_memory():
    batches, times = logged_decisions(workloads.decisions(10_000)), []
    for _ in range(6):
        started = time.process_time()
        evaluate(batches, "column:target_logp", gamma=0.99, estimators="is,pdis,wpdis,dr", **MODEL)
        times.append(time.process_time() - started)
    return min(times)


def commands(folder, baseline):
    """The baseline writes the datasets, since it cannot read later ones."""

    def run(*arguments):
        finish(start(baseline, "-m", "rollbeam", *arguments, "--json"))

    rng = np.random.default_rng(0)
    run("record", "CartPole-v1", folder / "data", "--steps", 5_000_000)
    run("record", "CartPole-v1", folder / "small", "--policy", POLICY, "--episodes", 1000, "--seed", 0)
    log = scenarios.with_columns(lambda rng: scenarios.small_segment(rng, 1_000_000), rng).episodes
    pyarrow.csv.write_csv(pa.table(log.steps).drop_columns("new_obs"), folder / "decisions.csv")
    log = inventory().play(rng, 1000, 1000, LOGGER)
    places = {"eps_id": np.repeat(np.arange(1000), 1000), "t": log.t, "truncated": log.t == 999}
    columns = {name: log.column(name) for name in ("obs", "actions", "rewards", "action_logp")}
    pyarrow.csv.write_csv(pa.table(places | columns), folder / "stock.csv")
    run("convert", folder / "stock.csv", folder / "stock")
    far, stocked = (
        "examples.cartpole_policies:greedy",
        save_policy(folder / "p.json", CANDIDATES["more stock"]),
    )
    return {
        "The command, on 5 million CartPole steps": [folder / "data", "--policy", POLICY, "--gamma", 0.99],
        "The command, on a CSV of a million decisions with times and users": [
            folder / "decisions.csv",
            "--policy",
            "prob:p",
        ],
        "The command with MIS, on a million steps of the stock problem": [
            folder / "stock",
            "--policy",
            stocked,
        ],
        "The command with LSTD, on 1,000 CartPole episodes": [
            folder / "small",
            "--policy",
            far,
            "--gamma",
            0.99,
        ],
    }


def seconds(package, arguments):
    if arguments is None:
        return finish(start(package, "-m", __spec__.name, "run"))[0]
    usage = finish(start(package, "-m", "rollbeam", "evaluate", *arguments, "--json"))[1]
    return usage.ru_utime + usage.ru_stime


def main(rounds=9):
    print("Job | CPU seconds | Baseline's | Ratio")
    ratios = []
    with checked_out(BASELINE) as baseline, tempfile.TemporaryDirectory() as folder:
        for name, arguments in ({IN_MEMORY: None} | commands(Path(folder), baseline)).items():
            times = [[seconds(package, arguments) for package in (PROJECT, baseline)] for _ in range(rounds)]
            now, before = np.median(times, axis=0)
            ratios.append(np.median(np.divide(*np.transpose(times))))
            print(name, f"{now:.3g}", f"{before:.3g}", f"{ratios[-1]:.2f}", sep=" | ", flush=True)
    if max(ratios) > MOST:
        raise SystemExit(f"The cost is over {MOST} times the baseline's.")


if __name__ == "__main__":
    if sys.argv[1:] == ["run"]:
        print(json.dumps(in_memory()))
    else:
        main(*map(int, sys.argv[1:]))
