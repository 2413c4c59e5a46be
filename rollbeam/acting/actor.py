"""A policy at work in a vector of environments."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rollbeam.acting.builtin_policies import NO_BEST_ACTION, MaskedRandomPolicy, RandomPolicy
from rollbeam.acting.policy import Policy, Prediction
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.acting.space_leaves import assemble
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import row_bytes
from rollbeam.errors import UsageError

__all__ = ["Actor", "Decision", "PolicyFailure"]

# `random` is drawn this far ahead: enough to hide numpy's cost per call, and still in the cache.
_BLOCK_BYTES = 256 << 10
_BLOCK_STEPS = 256


class Decision(NamedTuple):
    """An actor's answer for one step: the actions for the environment, and the columns to record.

    Later calls never write to either.
    """

    actions: Nest
    outputs: dict[str, Nest]


class Actor:
    """Calls the policy once per step for all slots, and keeps each slot's memory in `buffer`."""

    def __init__(self, policy: Policy, slots: int, rng: np.random.Generator, deterministic: bool) -> None:
        if deterministic and isinstance(policy, RandomPolicy | MaskedRandomPolicy):
            raise UsageError(*NO_BEST_ACTION)
        self.policy, self.buffer = policy, policy.new_buffer(slots)
        self._slots, self._rng, self._deterministic = slots, rng, deterministic
        self._ahead = self._drawn_ahead(policy) if isinstance(policy, RandomPolicy) else None

    def act(self, obs: Nest, active: Array | None = None) -> Decision:
        """Decide for every slot. Slots that are not `active` go unchecked, but still get a valid action."""
        if self._ahead is not None:
            return next(self._ahead)
        prediction = self.policy.predict(obs, self.buffer, active, self._rng)
        decision = self._decide(prediction, self._slots)
        if self.policy.is_recurrent:
            state = None if self.policy.initial_state is None else prediction.columns["state_out"]
            self.buffer.remember(decision.actions, state, prediction.outputs)
        return decision

    def observe(self, rewards: Array, done: Array) -> None:
        """Take in the result of the last decision. Slots that are `done` start afresh."""
        if self.policy.is_recurrent:
            self.buffer.observe(rewards, done)

    def reset(self, mask: Array) -> None:
        if self.policy.is_recurrent:
            self.buffer.clear(mask)

    def _decide(self, prediction: Prediction, rows: int) -> Decision:
        space = self.policy.action_space
        draws = [part.mode() if self._deterministic else part.sample(self._rng) for part in prediction.parts]
        outputs: dict[str, Nest] = {}
        logps = [draw.logp for draw in draws if draw.logp is not None]
        if prediction.chosen_logp is not None:
            outputs["action_logp"] = prediction.chosen_logp
        elif len(logps) == len(draws):
            outputs["action_logp"] = logps[0] if len(logps) == 1 else sum(logps, np.zeros(rows))
        if any(draw.raw is not None for draw in draws):
            raw = (draw.actions.copy() if draw.raw is None else draw.raw for draw in draws)
            outputs["raw_actions"] = assemble(raw, space)
        return Decision(assemble((draw.actions for draw in draws), space), outputs | prediction.columns)

    def _drawn_ahead(self, policy: RandomPolicy) -> Iterator[Decision]:
        slots = self._slots
        steps = min(max(_BLOCK_BYTES // (slots * (row_bytes(policy.action_space) + 8)), 1), _BLOCK_STEPS)
        while True:
            actions, outputs = self._decide(policy.for_rows(steps * slots), steps * slots)
            logp, nested = outputs["action_logp"], not isinstance(actions, np.ndarray)
            for start in range(0, steps * slots, slots):
                rows = slice(start, start + slots)
                step = _rows_of(actions, rows) if nested else actions[rows]
                yield Decision(step, {"action_logp": logp[rows]})


def _rows_of(nest: Nest, rows: slice) -> Nest:
    return map_nest(lambda leaf: leaf[rows], nest)
