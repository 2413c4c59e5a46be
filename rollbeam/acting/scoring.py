"""The log-probability that a policy gives to actions that another policy took."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from rollbeam.acting.bounds import Logged
from rollbeam.acting.logged_actions import logged_actions
from rollbeam.acting.policy import Policy, Prediction
from rollbeam.acting.policy_failure import PolicyFailure, refuse
from rollbeam.acting.space_leaves import assemble, split
from rollbeam.acting.state_buffer import StateBuffer
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces, row_bytes
from rollbeam.errors import DataError, RollbeamError, UsageError

# A network's activations are many times its input, so both are kept small.
_CALL_BYTES = 1 << 20
_CALL_ROWS = 4096


def score_actions(
    policy: Policy, episodes: Episodes, visit: Callable[[Array, Prediction], None] | None = None
) -> Array:
    """Per row, the float64 log-probability of the logged action, which may be -inf.

    For continuous actions it is a density over the same variable as the logged `action_logp`, so the two
    can be subtracted. A recurrent policy is replayed from its own initial state, and needs pieces that
    start at step 0. `visit` is shown all that `predictions` would yield.

    Raises:
        DataError: The rows lack something, or no density over their variable describes this policy.
        UsageError: The policy cannot score any logs.
        PolicyFailure: The policy raised, or its output is unusable.
    """
    scores = np.zeros(episodes.num_steps)
    if not episodes.num_steps:
        return scores
    replay = _Replay(policy, episodes)
    with replay.placed(DataError, np.arange(episodes.num_steps)):
        logged = logged_actions(policy, episodes)
    for rows, prediction in replay.predictions():
        with replay.placed(DataError, rows):
            for part, leaf in zip(prediction.parts, logged, strict=True):
                scores[rows] += part.log_prob(Logged(*(values[rows] for values in leaf)))
        if visit is not None:
            visit(rows, prediction)
    return scores


def predictions(policy: Policy, episodes: Episodes) -> Iterator[tuple[Array, Prediction]]:
    """The policy's answer for every row, given the logged history: some rows at a time, in no set order."""
    return _Replay(policy, episodes).predictions() if episodes.num_steps else iter(())


def _shapes(space: Space) -> dict[str, tuple[int, ...] | None]:
    return {path: leaf.shape if isinstance(leaf, Tensor) else None for path, leaf in leaf_spaces(space)}


class _Replay:
    def __init__(self, policy: Policy, episodes: Episodes) -> None:
        spaces = policy.observation_space, policy.action_space
        for ours, theirs in zip(spaces, (episodes.spec.observation, episodes.spec.action), strict=True):
            if _shapes(ours) != _shapes(theirs):
                raise DataError(
                    f"policy {policy.name} is for {ours}, but the logs hold {theirs}", "Check both."
                )
        self._policy, self._episodes = policy, episodes
        self._per_call = min(max(_CALL_BYTES // max(sum(map(row_bytes, spaces)), 1), 1), _CALL_ROWS)
        self._rng = np.random.default_rng(0)
        with self.placed(DataError, np.arange(episodes.num_steps)):
            for name in ("obs", "actions"):
                refuse(~episodes.known(name), f"{name} is null", "Leave this episode out.")
            if policy.is_recurrent:
                late = np.repeat(episodes.first_t != 0, episodes.lengths)
                refuse(late, "a recurrent policy needs the episode from step 0", "Pass whole episodes.")
            if policy.uses_rewards:
                unknown = ~episodes.known("rewards")
                unknown[episodes.offsets[1:] - 1] = False
                refuse(
                    unknown, "the policy takes prev_reward, but the reward is null", "Use logs with rewards."
                )
        self._obs = episodes.obs

    def predictions(self) -> Iterator[tuple[Array, Prediction]]:
        episodes, per_call = self._episodes, self._per_call
        if self._policy.is_recurrent:
            longest_first = np.argsort(-episodes.lengths, kind="stable")
            for start in range(0, len(episodes), per_call):
                yield from self._in_order(longest_first[start : start + per_call])
        else:
            for start in range(0, episodes.num_steps, per_call):
                rows = np.arange(start, min(start + per_call, episodes.num_steps))
                yield rows, self._predict(rows, self._policy.new_buffer(len(rows)))

    @functools.cached_property
    def _outcomes(self) -> tuple[Nest, Array]:
        return self._episodes.actions, np.ma.getdata(self._episodes.rewards)

    def _in_order(self, pieces: Array) -> Iterator[tuple[Array, Prediction]]:
        """Step through pieces, longest first, together. Those still running are always the first slots."""
        policy, (actions, rewards) = self._policy, self._outcomes
        starts, lengths = self._episodes.offsets[pieces], self._episodes.lengths[pieces]
        buffer, taken = policy.new_buffer(len(pieces)), split(actions, policy.action_space)
        for t, running in enumerate(np.searchsorted(-lengths, -np.arange(lengths[0])).tolist()):
            if running < len(buffer.prev_reward):
                buffer.keep_first(running)
            rows = starts[:running] + t
            prediction = self._predict(rows, buffer)
            yield rows, prediction
            state = None if policy.initial_state is None else prediction.columns["state_out"]
            buffer.remember(
                assemble((leaf[rows] for leaf in taken), policy.action_space), state, prediction.outputs
            )
            buffer.prev_reward = rewards[rows]

    def _predict(self, rows: Array, buffer: StateBuffer) -> Prediction:
        obs = map_nest(lambda leaf: leaf.take(rows, axis=0), self._obs)
        with self.placed(PolicyFailure, rows):
            prediction = self._policy.predict(obs, buffer, None, self._rng)
            if prediction.chosen:
                _refuse_sampling(prediction, self._policy.predict(obs, buffer, None, self._rng))
        return prediction

    @contextlib.contextmanager
    def placed(self, kind: type[RollbeamError], rows: Array) -> Iterator[None]:
        """Give a failure the policy's name, and its episode and step."""
        place = f"policy {self._policy.name}"
        try:
            yield
        except UsageError as error:
            raise UsageError(error, place=place) from error
        except PolicyFailure as error:
            row = int(rows[error.slot or 0])
            piece = int(np.searchsorted(self._episodes.offsets, row, "right")) - 1
            near = ", in the batch from" if error.slot is None else ","
            step = f"episode {self._episodes.id_column[piece].as_py()}, step {self._episodes.t[row]}"
            raise kind(error, place=f"{place}{near} {step}") from error


def _refuse_sampling(first: Prediction, second: Prediction) -> None:
    pairs = zip(first.parts, second.parts, strict=True)
    varies = not all(np.array_equal(one.mode().actions, other.mode().actions) for one, other in pairs)
    if varies or (first.chosen_logp is not None and first.chosen_logp.any()):
        raise UsageError(
            "it samples its own actions, so the probability of a logged one is unknown",
            "Have it return logits, probs, or mean and log_std.",
        )
