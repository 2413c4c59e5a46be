"""What is wrong with a log whatever the policy, and whether it is enough to move an answer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.nests import Array
from rollbeam.errors import mapped, option
from rollbeam.estimators.accumulator import logged_return
from rollbeam.estimators.estimates import FEWEST_EPISODES_FOR_INTERVAL
from rollbeam.evaluation.clusters import FEWEST_CLUSTERS
from rollbeam.evaluation.inputs import optional
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.tally import CutOff, EstimatorSums, Summary, Tally

# In standard errors. A bias of this size leaves a 95% interval right 92% of the time.
LARGEST_SHIFT = 0.5
_MOST_UNTIMED = 0.25


class Flaw(NamedTuple):
    """A warning. If it `matters`, no estimate is more than rough."""

    text: str
    matters: bool
    is_of_open: bool = False  # It matters only by how far the open episodes could move the mean return.


class OpenEpisodes(NamedTuple):
    """How far the open episodes that were left out could move the logged return, and each policy's."""

    logged: float
    policies: list[float]


def counts_in_words(left_out: dict[str, int]) -> str:
    return f"{left_out['open']:,} open (no last step) and {left_out['broken']:,} broken (a gap, or no step 0)"


def open_episodes(tally: Tally, sums: EstimatorSums, options: EvaluationOptions) -> OpenEpisodes:
    positions, ids = range(len(options.candidates)), tally.open_ids()
    if not ids:
        return OpenEpisodes(0.0, [0.0 for _ in positions])
    tables = []
    for batch in tally.unfinished.waiting():
        columns = [np.ones(batch.num_steps), options.gamma**batch.t * optional(batch, "rewards")]
        columns += [_log_ratios(batch.steps, position) for position in positions]
        totals = {str(n): np.add.reduceat(column, batch.offsets[:-1]) for n, column in enumerate(columns)}
        tables.append(pa.table(totals | {"id": batch.id_column}))
    table = pa.concat_tables(tables)
    names = table.column_names[:-1]
    table = table.filter(pa.compute.is_in(table["id"], pa.array(ids)))
    table = table.group_by("id", use_threads=False).aggregate([(name, "sum") for name in names])
    lengths, returns, *log_weights = (table[f"{name}_sum"].to_numpy() for name in names)
    shifts = sums.lifetimes.surprises(lengths, returns, options.gamma) / tally.episodes
    weighted = [float(np.exp(np.minimum(each, 50.0)) @ shifts) for each in log_weights]
    return OpenEpisodes(float(shifts.sum()), weighted)


def _log_ratios(steps: pa.RecordBatch, position: int) -> Array:
    name = f"ratio/{position}"
    return np.asarray(steps[name].to_numpy() if name in steps.schema.names else np.zeros(len(steps)))


def flaws_of(
    tally: Tally, summary: Summary, options: EvaluationOptions, cut_off: CutOff, open_shift: float
) -> Iterator[Flaw]:
    assert summary.sums is not None
    episodes, sums, left_out = summary.episodes, summary.sums, tally.left_out()
    returns = sums.policies[0].moments[logged_return]
    mean, tolerated = (
        math.exp(returns.scale) * returns.mean,
        LARGEST_SHIFT * returns.deviation / math.sqrt(episodes),
    )
    # Fewer flawed episodes than this, if they are ordinary ones, move a mean by under a quarter of its error.
    few = math.sqrt(episodes) / 4
    if options.fit_behaviour:
        yield Flaw(
            "The logging policy's probabilities were fitted by cloning, not logged. The weights carry that "
            "fit's error, and the intervals leave it out. They are wrong unless obs holds all that the "
            "actions were chosen by.",
            True,
        )
    yield from _filters(tally, max(abs(mean), *map(abs, sums.reward_range)) / episodes, tolerated)
    if any(left_out.values()):
        unmeasured = sum(left_out.values()) - len(tally.open_ids())
        yield Flaw(
            f"Episodes were left out: {counts_in_words(left_out)}. Long episodes are cut off more often, "
            "so the estimates favour short ones."
            + f" The open ones could move the mean return by about {open_shift:.2g}." * (open_shift > 0)
            + f" If they stop at a time limit with no end flag, add {option('time_limit')}."
            * bool(left_out["open"]),
            unmeasured > few or open_shift > tolerated,
            unmeasured <= few,
        )
    if cut_off.shift > tolerated:
        yield Flaw(_cut_off_in_words(cut_off, episodes), True)
    if untimed := sums.untimed:
        yield Flaw(
            f"The time of {untimed:,} episodes cannot be read, so they are not checked for drift or for "
            "being cut off. Write times as ISO 8601, such as 2027-01-31T13:00:00Z, or as seconds since 1970.",
            untimed > _MOST_UNTIMED * episodes,
        )
    if count := tally.stats.breaks:
        yield Flaw(
            f"At {count:,} of the steps, obs differs from the new_obs before it. If rows were lost there, "
            "or two episodes share an id, the weights are wrong. `rollbeam convert` names such steps.",
            count > few,
        )
    if repeats := summary.ids.repeats(episodes):
        yield Flaw(
            f"About {repeats:,} episodes have the id of another. All are counted, so if they are copies, the "
            "effective sample size is overstated. `rollbeam verify` names them.",
            repeats > few,
        )
    audited = [each for each in tally.steps.values() if each.cells]
    if audited and not any(each.has_nonzero_logp for each in audited):
        yield Flaw(
            "action_logp is 0 on every step, so it is a placeholder or the logging policy was deterministic. "
            "Importance sampling then says nothing about any other policy. Log a stochastic policy with its "
            "true log-probabilities.",
            True,
        )
    yield from _dependence(sums, options, few)
    if episodes < FEWEST_EPISODES_FOR_INTERVAL:
        yield Flaw(
            f"There are too few episodes for an interval: {episodes}, "
            f"where {FEWEST_EPISODES_FOR_INTERVAL} is the least. Log more episodes.",
            False,
        )


def policy_caveats(
    position: int, tally: Tally, sums: EstimatorSums, options: EvaluationOptions
) -> Iterator[str]:
    """What makes every estimate of one policy at best rough."""
    source, clusters = options.candidates[position].source, sums.clusters
    if (
        options.cluster is None
        and sums.lifetimes.by_length.keys.max() == 1
        and clusters.carries_over(position)
    ):
        yield (
            f"Each row was valued alone, but its action changes the other rows with its {clusters.name!r}. "
            f"Read those as one episode with {mapped('eps_id', clusters.name)}."
        )
    if isinstance(source, PolicySpec) and source.kind not in ("random", "table") and tally.lacks_obs:
        yield (
            "obs is 0 on every step, so this policy was valued as if every state were that one. Name the "
            f"columns that it goes by with {mapped('obs', 'COLUMNS')}."
        )


def _filters(tally: Tally, shift_per_step: float, tolerated: float) -> Iterator[Flaw]:
    """A step that was passed over may be a whole episode, or pay the most. If chosen by reward, even more."""
    for found, steps in sorted(tally.filtered_steps.items(), key=str):
        dropped = (
            None if found.source_steps is None or steps > found.source_steps else found.source_steps - steps
        )
        if dropped != 0:
            yield Flaw(
                f"The condition {found.condition!r} chose episodes by how they turned out"
                + (f", and left out {dropped:,} steps" if dropped else "")
                + ". A policy changes how episodes turn out, so these are not its returns. Select only by "
                "what is known when an episode begins.",
                dropped is None or found.by_reward or dropped * shift_per_step > tolerated,
            )


def _cut_off_in_words(cut_off: CutOff, episodes: int) -> str:
    kinds = (
        (cut_off.at_the_end, "end just as the log does"),
        (cut_off.truncated_early, "are truncated before the longest ends"),
    )
    found = " and ".join(f"{count:,} {what}" for count, what in kinds if count)
    return (
        f"Of {episodes:,} episodes, {found}, so they seem to be cut off. Their missing rewards could move "
        f"the mean return by about {cut_off.shift:.2g}. Select with {option('where')} those that began long "
        f"enough before the log's end to finish, or give the real limit with {option('time_limit')}."
    )


def _dependence(sums: EstimatorSums, options: EvaluationOptions, few: float) -> Iterator[Flaw]:
    clusters, sessions = sums.clusters, sums.sessions
    is_one_step = bool(sums.lifetimes.by_length.keys.max() == 1)
    if sessions.repeats and is_one_step:
        yield Flaw(
            f"Each row was read as an episode, but the column {sessions.name!r} repeats and looks like a "
            "session. If an action can change the rest of its session, read sessions as episodes with "
            f"{mapped('eps_id')}. If not, confirm that with {option('cluster', 'COLUMN')}, or "
            f"{option('cluster', 'none')}.",
            sessions.repeats > few,
        )
    if clusters.repeats and options.cluster is None:
        yield Flaw(
            f"The column {clusters.name!r} repeats and looks like a user, so each user's episodes are "
            f"resampled together. To turn that off, add {option('cluster', 'none')}."
            + (
                " Each row is still valued alone. If an action can change what its user does later, read "
                f"users as episodes with {mapped('eps_id', clusters.name)}."
            )
            * is_one_step,
            False,
        )
    if (effective := clusters.effective()) < FEWEST_CLUSTERS:
        yield Flaw(
            f"The column {clusters.name!r} gives only {effective:.1f} effective clusters, where an interval "
            f"needs {FEWEST_CLUSTERS}. The largest has {clusters.largest:,} episodes. Log more clusters, "
            f"leave a placeholder empty or, if episodes are independent, add {option('cluster', 'none')}.",
            True,
        )
