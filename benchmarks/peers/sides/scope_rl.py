"""SCOPE-RL's point estimates."""

from pathlib import Path

from scope_rl.ope import discrete

from benchmarks.peers import workloads
from benchmarks.peers.checks import check_close
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import Rows

ESTIMATORS = {
    "is": discrete.TrajectoryWiseImportanceSampling,
    "pdis": discrete.PerDecisionImportanceSampling,
    "wpdis": discrete.SelfNormalizedPDIS,
    "dr": discrete.DoublyRobust,
}


def estimators(meter: Meter, episodes: int) -> None:
    found = {}

    def job(steps: Rows, _: Path) -> int:
        for name, estimator in ESTIMATORS.items():
            found[name] = estimator().estimate_policy_value(
                step_per_trajectory=workloads.EPISODE_STEPS,
                action=steps["actions"],
                reward=steps["rewards"],
                pscore=steps["logged"],
                evaluation_policy_action_dist=steps["target"],
                state_action_value_prediction=steps["q"],
                gamma=workloads.GAMMA,
            )
        return len(steps["actions"])

    inputs = workloads.decisions(20), workloads.decisions(episodes)
    expected = workloads.textbook_estimates(inputs[1])
    meter.measure(
        "scope-rl", job, inputs, lambda _: check_close(found, expected, workloads.ESTIMATE_TOLERANCE)
    )
