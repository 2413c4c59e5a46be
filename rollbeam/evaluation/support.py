"""How much of a policy's probability lies on actions that the log shows could not be taken."""

import numpy as np

from rollbeam.acting.distributions import Categorical, Chosen
from rollbeam.acting.model_policy import MASK as MASK_KEY
from rollbeam.acting.policy import Prediction
from rollbeam.acting.space_leaves import flat, integer_range, is_continuous, is_declared, value_counts
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.nests import Array, natural_key
from rollbeam.episodes.spaces import DictOf, Tensor, leaf_spaces
from rollbeam.estimators.groups import KeyedSums
from rollbeam.evaluation.usual_names import MASK, matching

# A logit this far below the largest is a mask: no log would ever show that action.
_NEVER = 30.0
_CERTAIN = 1e-6  # A log-probability this near 0 is one of 1.
_MOST_LISTED_ACTIONS = 1 << 16


class LoggedChoices:
    """The actions that the logging policy could take in each row of a batch, as far as the log shows.

    `actions` has each row's action if that is a single integer, counted from `start`. `barred` is then
    `[rows, actions]`, from masks and logits. `forced` marks the rows in which no other action was possible.
    """

    def __init__(self, episodes: Episodes, logp: Array | None) -> None:
        self.space, rows = episodes.spec.action, episodes.num_steps
        self.is_discrete = not any(is_continuous(leaf) for _, leaf in leaf_spaces(self.space))
        self.forced = (
            np.abs(logp) <= _CERTAIN if logp is not None and self.is_discrete else np.zeros(rows, bool)
        )
        self.actions: Array | None = None
        self.barred: Array | None = None
        self.start = 0
        if self.is_discrete and isinstance(self.space, Tensor) and self.space.size == 1:
            self.actions = np.ma.getdata(episodes.actions).reshape(rows).astype(np.int64, copy=False)
            self.start = int(integer_range(self.space)[0][0]) if is_declared(self.space) else 0
            self._bar(episodes, self.actions - self.start)

    def _bar(self, episodes: Episodes, taken: Array) -> None:
        for barred in filter(np.any, _masks(episodes)):
            # A mask that bars the action that was taken means something else, such as the next step's.
            inside = (taken >= 0) & (taken < barred.shape[1])
            barred &= (inside & ~barred[np.arange(len(taken)), np.where(inside, taken, 0)])[:, None]
            self.barred = (
                barred | self.barred
                if self.barred is not None and self.barred.shape == barred.shape
                else barred
            )


def _masks(episodes: Episodes) -> list[Array]:
    """Each source's `[rows, actions]` flags of what was not allowed. An unknown cell allows all."""
    found, space = [], episodes.spec.observation
    names = sorted(matching(MASK, episodes.columns), key=natural_key)
    spread = [name for name in names if name[-1].isdigit()]
    sources = [[episodes.column(name)] for name in names if name not in spread]
    sources += [[episodes.column(name) for name in spread]] * bool(spread)
    if isinstance(space, DictOf) and (member := dict(space.members).get(MASK_KEY)):
        sources.append([decode(episodes.steps["obs"].field(MASK_KEY), member)])
    for parts in sources:
        if all(isinstance(part, np.ndarray) and part.dtype.kind in "biuf" for part in parts):
            found.append(np.hstack([flat(np.ma.filled(part <= 0, False)) for part in parts]))
    logits = episodes.column("action_dist_inputs") if "action_dist_inputs" in episodes.columns else None
    if isinstance(logits, np.ndarray) and logits.ndim == 2 and logits.dtype.kind == "f":
        logits = np.ma.filled(logits, 0.0)
        if logits.min() < logits.max() - _NEVER:
            found.append(logits < logits.max(axis=1, keepdims=True) - _NEVER)
    return found


class Coverage:
    """One policy's probabilities beside the `LoggedChoices`. `visit` is shown each of its predictions."""

    def __init__(self, choices: LoggedChoices) -> None:
        self._choices, self._on_barred = choices, 0.0
        self._actions: list[Array] = []
        self._masses: list[Array] = []

    def visit(self, rows: Array, prediction: Prediction) -> None:
        choices = self._choices
        if choices.actions is None or (listed := self._listed(prediction, len(rows))) is None:
            return
        actions, chances = listed
        if (forced := choices.forced[rows]).any():
            chances = chances * ~forced[:, None]
        if choices.barred is not None:
            places = np.broadcast_to(actions - choices.start, chances.shape)
            inside = (places >= 0) & (places < choices.barred.shape[1])
            barred = inside & choices.barred[rows[:, None], np.where(inside, places, 0)]
            self._on_barred += float((chances * barred).sum())
            chances = chances * ~barred
        self._actions.append(actions.ravel().astype(np.int64))
        self._masses.append(np.ones(len(rows)) @ chances if actions.ndim == 1 else chances.ravel())

    def _listed(self, prediction: Prediction, rows: int) -> tuple[Array, Array] | None:
        """The actions, for all rows or for each, and their `[rows, actions]` probabilities."""
        (part,), space = prediction.parts, self._choices.space
        if isinstance(part, Categorical):
            return part.choices()
        if isinstance(part, Chosen):
            return flat(part.mode().actions), np.ones((rows, 1))
        assert isinstance(space, Tensor)
        (count,) = value_counts(space)
        if not hasattr(part, "uniform") or count > _MOST_LISTED_ACTIONS:
            return None
        return self._choices.start + np.arange(count), np.broadcast_to(1 / count, (rows, count))

    def ruled_out(self, target_logp: Array) -> float:
        """The probability, summed over rows, of actions that a mask or a propensity of 1 excludes."""
        return self._on_barred - float(np.expm1(np.minimum(target_logp[self._choices.forced], 0.0)).sum())

    def by_action(self) -> KeyedSums | None:
        """The rest of its probability, summed over rows for each action. None if that is not known."""
        if not self._actions:
            return None
        return KeyedSums.of([np.concatenate(self._actions)], [np.concatenate(self._masses)])
