"""Off-policy evaluation of batches that come in any order, on any number of workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.episodes.schema import Spec
from rollbeam.errors import RollbeamError
from rollbeam.evaluation.balancing import LoggerCounts
from rollbeam.evaluation.inputs import lacks_obs, numbered, numbered_spec
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.result import result_of
from rollbeam.evaluation.scorer import Scorer
from rollbeam.evaluation.tally import STEPS, Tally, shortened, summarise

if TYPE_CHECKING:
    from rollbeam.evaluation.models.fitting import FittedModels

# Enough for full blocks of each length; a few megabytes for each policy.
_BUFFERED_STEPS = 1 << 17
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
        self._scorer_for(numbered_spec(spec, self.options.action_names))

    def fit(
        self, batches: Iterable[Episodes], advance: Callable[[float], None] = lambda _: None
    ) -> "FittedModels | None":
        """The models that the options ask for, if any, from one reading of all the episodes."""
        if not self.options.fits:
            return None
        from rollbeam.evaluation.models.fitting import FitOptions, fit_models

        def checked() -> Iterator[Episodes]:
            # What would fail the scoring should not wait until the fit is done.
            for batch in (numbered(each, self.options.action_names) for each in batches if len(each)):
                self._scorer_for(batch.spec).logged_columns(batch)
                yield batch

        options = self.options
        wanted = FitOptions(
            options.gamma,
            options.truncation,
            options.seed,
            options.fqe,
            options.fqe_updates,
            options.fit_behaviour,
        )
        specs = [
            one.source for one in options.candidates if options.fqe and isinstance(one.source, PolicySpec)
        ]
        if not options.logging_policies:
            return fit_models(checked(), specs, wanted, advance)
        counts = LoggerCounts()
        models = fit_models(
            counts.counted(checked(), lambda spec: self._scorer_for(spec).loggers), specs, wanted, advance
        )
        models.mixture = counts.mixture(len(options.logging_policies))
        return models

    def start(self, models: "FittedModels | None" = None) -> Tally:
        return Tally(models)

    def add(self, tally: Tally, episodes: Episodes) -> Tally:
        """Add whole episodes or pieces to `tally`, in place.

        Raises:
            DataError: A reward, log-probability or model value is missing or not usable.
        """
        if len(episodes):
            episodes = numbered(episodes, self.options.action_names)
            scorer = self._scorer_for(episodes.spec)
            self._note_hashes(tally, scorer.hashes)
            self._gather(
                tally, scorer.unscored(episodes) if scorer.needs_whole else scorer.score(episodes, tally)
            )
            scorer.sample(episodes, tally.sample)
            tally.lacks_obs = tally.lacks_obs and lacks_obs(episodes)
            tally.ends_assumed |= episodes.spec.ends_assumed
            if episodes.spec.outcome_filter:
                tally.filtered_steps[episodes.spec.outcome_filter] += episodes.num_steps
            tally.stats.add(episodes)
        return tally

    def merge(self, tallies: Iterable[Tally]) -> Tally:
        """One tally for all their episodes. It is the first, changed in place; the others stay the same."""
        remaining = iter(tallies)
        merged = next(remaining, None) or self.start()
        for tally in remaining:
            self._note_hashes(merged, tally.policy_hashes)
            merged.models = merged.models or tally.models
            merged.add_likelihoods(tally.likelihoods)
            for logger, steps in tally.steps.items():
                merged.steps[logger].merge(steps)
            merged.sample.merge(tally.sample)
            merged.lacks_obs &= tally.lacks_obs
            merged.ends_assumed |= tally.ends_assumed
            merged.filtered_steps += tally.filtered_steps
            merged.summary = tally.summary.merged(merged.summary) if tally.summary else merged.summary
            for batch in tally.buffered:
                self._buffer(merged, batch)
            for pieces in tally.unfinished.waiting():
                self._gather(merged, pieces)
            merged.stats.merge(tally.stats)
        return merged

    def flush(self, tally: Tally) -> Tally:
        """Turn the buffered episodes into sums, in place."""
        if tally.buffered:
            tally.summary = summarise(concat(tally.buffered), self.options).merged(tally.summary)
            tally.buffered, tally.buffered_steps = [], 0
        return tally

    def result(self, tally: Tally, *, several_loggers: bool = False) -> dict[str, Any]:
        """The estimates so far, as strict JSON. `tally` stays the same.

        `several_loggers` says that the data's own records name more than one logging policy.

        Raises:
            DataError: No episode is whole.
        """

        def scorer_for(spec: Spec) -> Scorer:
            self._note_hashes(tally, self._scorer_for(spec).hashes)
            return self._scorer_for(spec)

        return result_of(self.flush(replace(tally)), self.options, scorer_for, several_loggers)

    def _scorer_for(self, spec: Spec) -> Scorer:
        self._scorer = self._scorer or Scorer(self.options, spec)
        return self._scorer

    def _note_hashes(self, tally: Tally, hashes: tuple[str | None, ...]) -> None:
        tally.policy_hashes = tally.policy_hashes or hashes
        for candidate, first, second in zip(
            self.options.candidates, tally.policy_hashes, hashes, strict=False
        ):
            if first != second and candidate.is_stored:
                raise RollbeamError(
                    "it changed while it was being evaluated",
                    "Run again, on a copy that nothing writes to.",
                    place=f"policy {candidate.name}",
                )

    def _gather(self, tally: Tally, pieces: Episodes) -> None:
        finished = tally.unfinished.add(pieces)
        # Only unscored pieces have spaces, so other merges load no policy.
        if pieces.spec.spaces:
            finished = (self._scorer_for(whole.spec).score(whole, tally) for whole in _joined(finished))
        for whole in shortened(finished, self.options.gamma):
            if STEPS in whole.columns:
                tally.summary = summarise(whole, self.options).merged(tally.summary)
            else:
                self._buffer(tally, whole)

    def _buffer(self, tally: Tally, whole: Episodes) -> None:
        tally.buffered.append(whole)
        tally.buffered_steps += whole.num_steps
        if tally.buffered_steps >= _BUFFERED_STEPS or len(tally.buffered) >= _BUFFERED_BATCHES:
            self.flush(tally)


def _joined(batches: Iterable[Episodes]) -> Iterator[Episodes]:
    """Whole episodes, from batches of which some stop within an episode that the next goes on with."""
    held = []
    for batch in batches:
        held.append(batch)
        if batch.endings[-1] != Ending.OPEN:
            yield concat(held).joined()
            held = []


def evaluate_episodes(batches: Sequence[Episodes], options: EvaluationOptions) -> dict[str, Any]:
    """Evaluate these batches in this process. The result is the same as that of `Evaluate`."""
    evaluator = Evaluator(options)
    tally = evaluator.start(evaluator.fit(batches))
    for batch in batches:
        evaluator.add(tally, batch)
    return evaluator.result(tally)
