"""The log-probability that a policy gives to the actions that another policy logged."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from rollbeam.acting.policies.base import Policy, Prediction, StateBuffer
from rollbeam.acting.policies.builtin import uniform_over
from rollbeam.acting.policies.distributions import Bounds, Logged, PolicyFailure, Route, refuse
from rollbeam.acting.space_leaves import assemble, declare_spaces, flat, is_continuous, is_declared, split
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces, row_bytes
from rollbeam.errors import DataError, RollbeamError, UsageError

# A network's activations are many times its input, so both are kept small.
_CALL_BYTES = 1 << 20
_CALL_ROWS = 4096


def logged_actions(policy: Policy, episodes: Episodes) -> list[Logged]:
    """The logged actions in the form that `policy` can score.

    One entry for each leaf of the policy's action space. A failure's slot is a row of `episodes`.
    """
    space, rows = policy.action_space, episodes.num_steps
    found = [leaf for _, leaf in leaf_spaces(space)]
    as_actions = np.full(rows, Route.ACTION, np.int8)
    logged = [
        Logged(
            values,
            flat(values).astype(np.float64) if is_continuous(leaf) else np.empty((rows, 0)),
            as_actions,
        )
        for leaf, values in zip(found, split(episodes.actions, space), strict=True)
    ]
    if not any(map(is_continuous, found)):
        return logged
    routes = _routes_without_raw(policy, episodes, logged)
    has_raw = episodes.known("raw_actions")
    try:
        raws = split(episodes.column("raw_actions"), space) if has_raw.any() else None
    except (LookupError, ValueError) as error:
        raise PolicyFailure("raw_actions is not nested like actions", "Correct the logs.") from error
    for position, leaf in enumerate(found):
        if isinstance(leaf, Tensor) and is_continuous(leaf):
            part = logged[position]._replace(routes=routes)
            if raws is not None:
                part = _with_raw(part, np.ma.getdata(raws[position]), has_raw, Bounds(leaf), policy, episodes)
            refuse(~np.isfinite(part.sample), "the logged action is not finite", "Leave this episode out.")
            logged[position] = part
    return logged


def _whole_pieces(holds: Array, episodes: Episodes) -> Array:
    """Per row, whether `holds` is true throughout its piece. One policy made each episode."""
    return np.repeat(np.logical_and.reduceat(holds, episodes.offsets[:-1]), episodes.lengths)


def _routes_without_raw(policy: Policy, episodes: Episodes, logged: list[Logged]) -> Array:
    stated = policy.options.logged
    if stated is not None or not episodes.spec.actions_as_logged:
        return np.full(episodes.num_steps, stated or Route.ACTION, np.int8)
    routes = np.full(episodes.num_steps, Route.UNSTATED, np.int8)
    found = [leaf for _, leaf in leaf_spaces(policy.action_space)]
    if "action_logp" in episodes.columns and all(map(is_declared, found)):
        # The mark covers a whole dataset, which may also hold episodes of a uniform policy.
        uniform = sum(uniform_over(leaf).log_prob(part) for leaf, part in zip(found, logged, strict=True))
        recorded = np.ma.getdata(episodes.column("action_logp"))
        routes[_whole_pieces(np.isclose(recorded, uniform, rtol=1e-6, atol=1e-6), episodes)] = Route.ACTION
    return routes


def _with_raw(
    part: Logged, raw: Array, has_raw: Array, bounds: Bounds, policy: Policy, episodes: Episodes
) -> Logged:
    if raw.size != part.sample.size or raw.dtype.kind != "f":
        raise PolicyFailure("raw_actions does not have the shape and type of actions", "Correct the logs.")
    if not bounds.declared:
        refuse(has_raw, "raw_actions cannot be read without the bounds of the actions", declare_spaces())
    actions, sample = part.sample, np.where(has_raw[:, None], flat(raw), part.sample)
    # Another program may have done the same arithmetic in lower precision.
    precision = 4 * max(float(np.finfo(dtype).eps) for dtype in (raw.dtype, bounds.leaf.dtype))
    stretch_error = precision * (np.abs(bounds.centre) + bounds.radius)
    explains = {}
    for route in bounds.routes:
        error = np.abs(flat(bounds.apply(sample, route)) - actions)
        allowed = precision * np.abs(actions) if route == Route.CLIP else stretch_error
        explains[route] = (error <= allowed).all(axis=1) | ~has_raw
    # Routes can agree on a short piece. The one that explains most rows wins, then the policy's own.
    own = policy.options.bounds or Route.CLIP
    routes, settled = part.routes.copy(), ~has_raw
    for route in sorted(explains, key=lambda route: (-int(explains[route].sum()), route != own)):
        rows = _whole_pieces(explains[route], episodes) & ~settled
        routes[rows], settled = route, settled | rows
    refuse(
        ~settled,
        f"this episode's actions are not its raw_actions clipped, rescaled or squashed to {bounds.leaf}, so "
        "what action_logp describes is unknown",
        "Check the action space.",
    )
    return Logged(part.actions, sample, routes)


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
