"""`rollbeam evaluate` on ICU-Sepsis (Choudhary, Gupta and Thomas 2024), beside its exact values.

The task's transitions and its clinicians' policy were estimated from hospital records. Its optimal policies
often take actions that a log of 5,000 patients shows once or never.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tests.evaluation.tabular import Mdp
from tests.support.cli import PROJECT, run_process

DYNAMICS = PROJECT / ".tools/icu-sepsis/icu_sepsis/envs/assets/dynamics.npz"
STATES, SURVIVAL, PATIENTS, HORIZON = 713, 714, 5000, 500


def load():
    """The task, with death and survival joined as the end, and the clinicians' policy."""
    with np.load(DYNAMICS) as data:
        moves, start, clinicians = (
            data["tx_mat"][:STATES],
            data["d_0"][:STATES],
            data["expert_policy"][:STATES],
        )
    ends = moves[:, :, STATES:].sum(axis=2, keepdims=True)
    transition = np.concatenate([moves[:, :, :STATES], ends], axis=2)
    reward = np.zeros_like(transition)
    reward[:, :, -1] = moves[:, :, SURVIVAL] / np.maximum(ends[:, :, 0], 1e-300)
    return Mdp(start, transition, reward, HORIZON), clinicians


def solve(mdp, policy):
    """Its action values and its chance of survival."""
    moves, pays = mdp.transition[:, :, :-1], (mdp.transition * mdp.reward).sum(axis=2)
    values = np.linalg.solve(
        np.eye(STATES) - np.einsum("sa,sax->sx", policy, moves), (policy * pays).sum(axis=1)
    )
    return pays + moves @ values, float(mdp.initial @ values)


def write_log(path, rng, mdp, clinicians):
    log = mdp.play(rng, PATIENTS, clinicians, clinicians)
    columns = {"patient": np.repeat(log.ids, log.lengths), "t": log.t}
    columns |= {name: log.column(name) for name in ("obs", "actions", "action_logp")}
    columns |= {
        "rewards": 1.0 * (rng.random(log.num_steps) < log.rewards),
        "terminated": log.new_obs == STATES,
    }
    pyarrow.csv.write_csv(pa.table(columns), path)


def main(runs=6, seed=20261231):
    mdp, clinicians = load()
    (q, logged), policies, truths = solve(mdp, clinicians), {}, {}
    for name in ["one-step", *["optimal"] * 10]:
        policies[name] = np.eye(25)[q.round(10).argmax(axis=1)]
        q, truths[name] = solve(mdp, policies[name])
    print(f"The clinicians' value is {logged:.3f}.")
    print("Log", "Policy", "Truth", "Estimator", "Verdict", "Estimate", "Gain", sep=" | ")
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        options = ["--map", "eps_id=patient", "--estimators", "all", "--json"]
        for name, policy in policies.items():
            Path(folder, f"{name}.json").write_text(json.dumps({"probs": policy.tolist()}))
            options += ["--policy", Path(folder, f"{name}.json")]
        for run in range(runs):
            write_log(
                log := Path(folder, "patients.csv"), np.random.default_rng([seed, run]), mdp, clinicians
            )
            result = run_process("evaluate", log, *options).json
            for name, policy in zip(policies, result["policies"], strict=True):
                key, status = policy["verdict"]["estimator"], policy["verdict"]["status"]
                entry = policy["estimates"][key or "dm"]
                wrong += key is None or entry["gain"]["value"] <= 0
                figures = f"{entry['value']:.3f}", f"{entry['gain']['value']:+.3f}"
                print(run, name, f"{truths[name]:.3f}", key, status, *figures, sep=" | ", flush=True)
    if wrong:
        raise SystemExit(f"{wrong} estimates are absent or have the wrong sign.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
