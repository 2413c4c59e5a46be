"""Planning and playing a whole rollout without Beam."""

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.acting.rollout import RolloutOptions, RolloutWorker, plan_rollout

ENVS = "tests.support.envs"
MODES = ["NextStep", "SameStep", "Disabled"]


def plan(env, policy="random", seed=0, **options):
    return plan_rollout(RolloutOptions(env=env, policy=PolicySpec.parse(policy, None), seed=seed, **options))


def play(plan, **options):
    player = RolloutWorker(plan, **options)
    return [batch for index in range(plan.item_count) for batch in player.play(index)]
