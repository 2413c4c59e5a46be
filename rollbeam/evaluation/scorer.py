"""From logged episodes to the few numbers a step that the estimators need."""

from dataclasses import replace

import pyarrow as pa

from rollbeam.acting.policy import Policy
from rollbeam.acting.scoring import score_actions
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import same_values
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError
from rollbeam.estimators.accumulator import Target
from rollbeam.evaluation import inputs
from rollbeam.evaluation.options import Candidate

_REPLAYED_COLUMNS = ("obs", "actions", "raw_actions")


class Scorer:
    """The candidates, loaded for one pair of spaces.

    Its batches have `rewards`, `action_logp` and, for candidate number N, `logp/N`, `q/N` and `v/N`.
    """

    def __init__(self, candidates: tuple[Candidate, ...], spec: Spec) -> None:
        self._candidates, self._spec = candidates, spec
        self._policies: dict[int, Policy] = {
            index: candidate.source.load(spec.observation, spec.action)
            for index, candidate in enumerate(candidates)
            if not isinstance(candidate.source, str)
        }
        self._recurrent = [index for index, policy in self._policies.items() if policy.is_recurrent]

    def score_pieces(self, pieces: Episodes) -> Episodes:
        """Score all that needs no history. Observations stay only if a recurrent policy needs them."""
        self._check_spaces(pieces)
        columns = {"rewards": inputs.rewards_of(pieces), "action_logp": inputs.logged_logp(pieces)}
        for index, candidate in enumerate(self._candidates):
            if isinstance(candidate.source, str):
                columns[f"logp/{index}"] = inputs.column_logp(pieces, candidate.source)
            elif index not in self._recurrent:
                columns[f"logp/{index}"] = self._score(index, pieces)
            if candidate.q_column and candidate.v_column:
                columns[f"q/{index}"] = inputs.model_values(pieces, candidate.q_column)
                columns[f"v/{index}"] = inputs.model_values(pieces, candidate.v_column)
        if not self._recurrent:
            return replace(pieces, spec=Spec({}), steps=pa.record_batch(columns))
        kept = {name: pieces.steps.column(name) for name in _REPLAYED_COLUMNS if name in pieces.columns}
        return replace(pieces, steps=pa.record_batch(columns | kept))

    def score_whole(self, episodes: Episodes) -> Episodes:
        """Replay the recurrent policies over whole episodes of scored pieces, and drop the observations."""
        columns = {name: episodes.steps[name] for name in episodes.columns if name not in _REPLAYED_COLUMNS}
        columns |= {f"logp/{index}": self._score(index, episodes) for index in self._recurrent}
        return replace(episodes, spec=Spec({}), steps=pa.record_batch(columns))

    def _score(self, index: int, episodes: Episodes) -> Array:
        what = f"the log-probability from policy {self._candidates[index].name!r}"
        return inputs.target_logp(episodes, score_actions(self._policies[index], episodes), what)

    def _check_spaces(self, pieces: Episodes) -> None:
        if not self._policies or pieces.spec == self._spec:
            return
        for name in ("obs", "actions"):
            first, found = self._spec.spaces[name], pieces.spec.spaces[name]
            if not same_values(first, found):
                raise DataError(
                    f"episode {pieces.id_column[0].as_py()}: {name} holds {found}, but earlier episodes have "
                    f"{first}. Evaluate each environment's episodes separately."
                )


def targets_of(scored: Episodes, candidates: tuple[Candidate, ...]) -> list[Target]:
    logged = scored.column("action_logp")
    return [
        Target(
            scored.column(f"logp/{index}") - logged,
            scored.column(f"q/{index}") if candidate.q_column else None,
            scored.column(f"v/{index}") if candidate.v_column else None,
        )
        for index, candidate in enumerate(candidates)
    ]
