"""Off-policy evaluation of batches that come in any order, on any number of workers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rollbeam.episodes.batch import Episodes, concat
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.spec import Spec
from rollbeam.estimators.accumulator import accumulate, merge_sums
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.result import result_of
from rollbeam.evaluation.scorer import Scorer, targets_of
from rollbeam.evaluation.tally import Tally

# Enough for full blocks of each length; a few megabytes for each policy.
_BUFFERED_STEPS = 1 << 18
_BUFFERED_BATCHES = 2048


class Evaluator:
    """Adds episodes to tallies, merges tallies and reads off the result.

    Policies load once, from the first batch's spaces. A pickled copy loads its own.
    """

    def __init__(self, options: EvaluationOptions) -> None:
        self.options = options
        self._scorer: Scorer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluator, (self.options,)

    def check(self, spec: Spec) -> None:
        """Load the policies now, so that one that does not fit `spec` fails before any work is done."""
        self._scorer_for(spec)

    def start(self) -> Tally:
        return Tally()

    def add(self, tally: Tally, episodes: Episodes) -> Tally:
        """Add whole episodes or pieces to `tally`, in place.

        Raises:
            DataError: A reward, log-probability or model value is missing or not usable.
        """
        if len(episodes):
            self._gather(tally, self._scorer_for(episodes.spec).score_pieces(episodes))
        return tally

    def merge(self, tallies: Iterable[Tally]) -> Tally:
        """One tally for all their episodes. It is the first, changed in place; the others stay the same."""
        remaining = iter(tallies)
        merged = next(remaining, None) or self.start()
        for tally in remaining:
            merged.sums = merge_sums(merged.sums, tally.sums)
            merged.steps += tally.steps
            merged.has_nonzero_logp |= tally.has_nonzero_logp
            for batch in tally.buffered:
                self._buffer(merged, batch)
            for pieces in tally.unfinished_pieces():
                self._gather(merged, pieces)
        return merged

    def flush(self, tally: Tally) -> Tally:
        """Turn the buffered episodes into sums, in place."""
        if tally.buffered:
            batch, options = concat(tally.buffered), self.options
            keys, targets = hash_ids(batch.id_column, options.seed), targets_of(batch, options.candidates)
            sums = accumulate(keys, batch.lengths, batch.rewards, targets, options.gamma)
            tally.sums = merge_sums(tally.sums, sums)
            tally.steps += batch.num_steps
            tally.has_nonzero_logp |= bool(batch.column("action_logp").any())
            tally.buffered, tally.buffered_steps = [], 0
        return tally

    def result(self, tally: Tally) -> dict[str, Any]:
        """The estimates so far, as strict JSON. `tally` stays the same.

        Raises:
            DataError: No episode is whole.
        """
        return result_of(self.flush(replace(tally)), self.options)

    def _scorer_for(self, spec: Spec) -> Scorer:
        self._scorer = self._scorer or Scorer(self.options.candidates, spec)
        return self._scorer

    def _gather(self, tally: Tally, scored: Episodes) -> None:
        for whole in tally.unfinished.add(scored):
            # Spaces survive scoring only for a recurrent policy, so other merges load no policy.
            replay = bool(whole.spec.spaces)
            self._buffer(tally, self._scorer_for(whole.spec).score_whole(whole) if replay else whole)

    def _buffer(self, tally: Tally, whole: Episodes) -> None:
        tally.buffered.append(whole)
        tally.buffered_steps += whole.num_steps
        if tally.buffered_steps >= _BUFFERED_STEPS or len(tally.buffered) >= _BUFFERED_BATCHES:
            self.flush(tally)


def evaluate_episodes(batches: Iterable[Episodes], options: EvaluationOptions) -> dict[str, Any]:
    """What `Evaluate` gives, without Beam."""
    evaluator = Evaluator(options)
    tally = evaluator.start()
    for batch in batches:
        evaluator.add(tally, batch)
    return evaluator.result(tally)
