"""Working out, from the rows, which variable the logged `action_logp` describes."""

import numpy as np

from rollbeam.acting.bounds import Bounds, Logged, Route
from rollbeam.acting.policy import Policy
from rollbeam.acting.policy_failure import PolicyFailure, refuse
from rollbeam.acting.space_leaves import declare_spaces, flat, is_continuous, is_declared, split
from rollbeam.acting.uniform import uniform_over
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor, leaf_spaces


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
