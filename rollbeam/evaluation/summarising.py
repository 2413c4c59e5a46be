"""From whole, scored episodes to the sums that are kept of them."""

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.estimators.accumulator import Target, accumulate
from rollbeam.estimators.support import Support
from rollbeam.evaluation.logged import Groups, IdSample
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.tally import Likelihood, Summary


def summarise(scored: Episodes, options: EvaluationOptions) -> Summary:
    positions, starts, rewards = range(len(options.candidates)), scored.offsets[:-1], scored.rewards
    keys, returns = hash_ids(scored.id_column, options.seed), np.add.reduceat(rewards, starts)
    targets = [_target(scored, position, options) for position in positions] if options.estimators else []
    if targets and options.return_range:
        _check_range(scored, options.gamma, *options.return_range)
    settings = options.gamma, options.clip_weights, options.estimators
    sums = accumulate(keys, scored.lengths, rewards, targets, *settings) if targets else []
    return Summary(
        sums=sums,
        supports=[Support.of(t.log_ratios, scored.column(f"ruled_out/{n}")) for n, t in enumerate(targets)],
        likelihoods=[Likelihood.of(scored.column(f"logp/{position}")) for position in positions],
        overall=Groups.of(np.zeros(len(scored)), returns, scored.lengths),
        by_version=Groups.of(scored.column("weights_seq_no")[starts], returns, scored.lengths),
        ids=IdSample().merged(IdSample.of(keys)),
        truncated=int((scored.truncated & ~scored.terminated).sum()),
        has_nonzero_logp=options.uses_weights and bool(scored.column("action_logp").any()),
        rewards_from=float(rewards.min(initial=0.0)),
        rewards_to=float(rewards.max(initial=0.0)),
    )


def _target(scored: Episodes, position: int, options: EvaluationOptions) -> Target:
    def own(name: str) -> Array | None:
        return scored.column(f"{name}/{position}") if f"{name}/{position}" in scored.columns else None

    log_ratios = (
        own("logp") - scored.column("action_logp") if options.uses_weights else np.zeros(scored.num_steps)
    )
    tails = own("tail")
    return Target(log_ratios, own("q"), own("v"), None if tails is None else tails[scored.offsets[1:] - 1])


def _check_range(scored: Episodes, gamma: float, low: float, high: float) -> None:
    returns = np.add.reduceat(gamma**scored.t * scored.rewards, scored.offsets[:-1])
    slack = 1e-9 * (high - low)
    if (outside := (returns < low - slack) | (returns > high + slack)).any():
        episode = int(outside.argmax())
        raise DataError(
            f"episode {scored.id_column[episode].as_py()}: its discounted return is {returns[episode]:g}, "
            f"outside the stated range of {low:g} to {high:g}. Give a range that holds every possible return."
        )
