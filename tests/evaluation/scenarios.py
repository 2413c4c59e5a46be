"""Simulated logs with known answers: traps for an evaluation, and controls on which it must still decide.

Each scenario takes a random generator and gives a `Case`. Tables of probabilities and of mean rewards are
`[state, action]`.
"""

import json
import tempfile
import zlib
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy import special, stats

from rollbeam.episodes.batch import Ending, Episodes, build_episodes, concat, spans
from tests.evaluation.cartpole import mean_return, play, random_logs
from tests.evaluation.cases import evaluate, stay_or_leave, stay_or_leave_value
from tests.evaluation.tabular import model_win

DAY, NEW_YEAR = 86_400, 1_704_067_200


@dataclass
class Case:
    """`policies` are tables, functions or specs, with true returns `values`. `logged` is the logger's."""

    episodes: Episodes
    policies: list
    values: list
    logged: float
    options: dict = field(default_factory=dict)

    def result(self, **options):
        with tempfile.TemporaryDirectory() as folder:
            specs = {}
            for number, policy in enumerate(self.policies):
                specs[str(number)] = policy
                if not (isinstance(policy, str) or callable(policy)):
                    specs[str(number)] = Path(folder, f"{number}.json")
                    specs[str(number)].write_text(json.dumps({"probs": np.asarray(policy).tolist()}))
            return evaluate(self.episodes, specs, **self.options | options)


def draw(rng, probabilities):
    return (probabilities.cumsum(axis=1)[:, :-1] <= rng.random((len(probabilities), 1))).sum(axis=1)


def rows_of(rng, obs, actions, propensities, rewards, lengths=None, endings=Ending.TERMINATED, **extras):
    lengths = np.ones(len(actions), np.int64) if lengths is None else lengths
    return build_episodes(
        ids=pa.array(rng.integers(1 << 60) + np.arange(len(lengths))),
        lengths=lengths,
        endings=np.full(len(lengths), endings),
        obs=obs,
        actions=actions,
        rewards=np.asarray(rewards, float),
        new_obs=None,
        extras={"action_logp": np.log(propensities), **extras},
    )


def clicks(rng, means):
    return rng.random(len(means)) < means


def spread(rng, means):
    return means * rng.uniform(0.5, 1.5, len(means))


def normal(rng, means):
    return rng.normal(means)


def baskets(rng, means, sigma=1.5):
    return clicks(rng, means) * rng.lognormal(-(sigma**2) / 2, sigma, len(means))


def bandit(rng, rows, logger, target, means, shares=(1.0,), pay=clicks, written=None):
    """`shares` are those of the states. `written` is the table that the propensities come from."""
    logger, target, means = np.broadcast_arrays(*map(np.atleast_2d, (logger, target, means)))
    state = rng.choice(len(shares), rows, p=shares)
    action = draw(rng, logger[state])
    written = logger if written is None else np.broadcast_to(written, logger.shape)
    episodes = rows_of(
        rng, state, action, written[state, action], pay(rng, means[state, action]), p=target[state, action]
    )
    values = [float(np.dot(shares, (policy * means).sum(axis=1))) for policy in (target, logger)]
    return Case(episodes, [target], values[:1], values[1])


def as_column(scenario, rng):
    """The candidate is only a column, and the state shows only through one of three noisy features."""
    case = scenario(rng)
    obs = rng.normal(size=(case.episodes.num_steps, 3))
    obs[:, 1] = 20 + 30 * (case.episodes.obs + rng.random(len(obs)))
    old = case.episodes
    extras = {name: old.column(name) for name in old.columns[5:]}
    chances = np.exp(old.column("action_logp"))
    return replace(
        case, episodes=rows_of(rng, obs, old.actions, chances, old.rewards, **extras), policies=["prob:p"]
    )


def small_segment(rng, rows=20_000, rate=0.01, segment=0.05, epsilon=0.1, lift=1.3, pay=clicks):
    """The candidate differs from an epsilon-greedy logger in one segment only."""
    greedy, means = np.eye(5) * (1 - epsilon) + epsilon / 5, np.full((2, 5), rate)
    means[1, 1] *= lift
    return bandit(rng, rows, greedy[[0, 0]], greedy[:2], means, (1 - segment, segment), pay)


def sweep(rng):
    rows, rate, segment = np.exp(rng.uniform(np.log([5000, 0.003, 0.02]), np.log([50_000, 0.2, 0.99])))
    return small_segment(
        rng, int(rows), rate, segment, rng.choice([0.05, 0.1, 0.2, 0.3]), rng.uniform(0.7, 1.3)
    )


def rare_failures(rng):
    """As `small_segment`, but nearly every row pays and the rare ones do not."""
    case = small_segment(rng, pay=lambda rng, means: ~clicks(rng, means))
    return replace(case, values=[1 - case.values[0]], logged=1 - case.logged)


def unlogged_action(rng, logger=(0.7, 0.2, 0.1, 0)):
    return bandit(rng, 3000, logger, (0.2, 0.3, 0.45, 0.05), (0.8, 0.82, 0.86, 0))


def unlogged_in_a_state(rng):
    logger, means = [(0.6, 0.2, 0.2), (0.5, 0.5, 0)], [(1, 1, 1.2), (10, 10, 10)]
    return bandit(rng, 5000, logger, [(0.3, 0.1, 0.6), (0.4, 0.4, 0.2)], means, (0.97, 0.03), spread)


def forced_segment(rng):
    logger, target = [(0.6, 0.2, 0.2), (1, 0, 0)], [(0.3, 0.1, 0.6), (0.7, 0.1, 0.2)]
    return bandit(rng, 10_000, logger, target, [(1, 1, 1.35), (30, 30, 30)], (0.98, 0.02), spread)


def ignored_mask(rng):
    """The truth is for the candidate as it would be deployed, renormalised over the allowed actions."""
    allowed, table = np.array([[1, 1, 1], [1, 1, 0]]), np.tile([0.2, 0.2, 0.6], (2, 1))
    logger, target = (
        p * allowed / (p * allowed).sum(axis=1, keepdims=True) for p in ((0.5, 0.35, 0.15), table)
    )
    case = bandit(rng, 3000, logger, target, [(1, 1, 1.1), (4, 4, 4)], (0.92, 0.08), spread)
    old = case.episodes
    columns = old.obs, old.actions, np.exp(old.column("action_logp")), old.rewards
    episodes = rows_of(rng, *columns, p=table[old.obs, old.actions], action_mask=allowed[old.obs])
    return replace(case, episodes=episodes, policies=[table])


def heavy_tail(rng, rows=10_000, sigma=1.5):
    return bandit(
        rng, rows, (0.6, 0.3, 0.1), (0.2, 0.3, 0.5), (0.05, 0.05, 0.055), pay=partial(baskets, sigma=sigma)
    )


def rare_loss(rng):
    """A log that shows no loss cannot be judged without `return_range`, so this case gives one."""
    rates = np.array([0.0002, 0.0002, 0.001])
    case = bandit(rng, 5000, logger := (0.6, 0.3, 0.1), target := (0.2, 0.3, 0.5), (0.3, 0.3, 0.4))
    rewards = case.episodes.rewards - 200 * clicks(rng, rates[case.episodes.actions])
    episodes = case.episodes.with_column("rewards", pa.array(rewards))
    values = [case.values[0] - 200 * rates @ target], case.logged - 200 * rates @ logger
    return Case(episodes, case.policies, *values, {"return_range": (-200, 1)})


def lifetimes(rng, count, logger, target, hazards, pays, steps=None):
    """One state, in which each action has its own chance of ending the episode, for at most `steps` steps.

    Gives the lengths, whether each episode ended by itself, the actions, and both policies' true returns.
    """
    logger, hazards = np.array(logger), np.array(hazards)
    natural = rng.geometric(logger @ hazards, count)
    lengths = natural if steps is None else np.minimum(natural, steps)
    last = spans(np.ones(count, np.int64), lengths) == np.repeat(natural, lengths)
    odds = logger * np.where(last[:, None], hazards, 1 - hazards)
    actions = draw(rng, odds / odds.sum(axis=1, keepdims=True))
    return (
        lengths,
        lengths == natural,
        actions,
        [np.dot(p, pays) / np.dot(p, hazards) for p in (target, logger)],
    )


def subscribers(rng, marked=Ending.TERMINATED, days=60, jitter=0.0, starts=60, whole=False):
    """They start over `starts` days, and the export ends after `days`. `marked` ends the active ones."""
    start, pays = rng.integers(0, starts, 4000), np.array([1, 1.9])
    lengths, ended, actions, (value, logged) = lifetimes(
        rng, 4000, (0.5, 0.5), (0.55, 0.45), (0.03, 0.07), pays, None if whole else days - start
    )
    times = NEW_YEAR + DAY * (spans(start, lengths) + np.repeat(jitter * rng.random(4000), lengths))
    half, endings = np.full(len(actions), 0.5), np.where(ended, Ending.TERMINATED, marked)
    episodes = rows_of(rng, 0 * actions, actions, half, pays[actions], lengths, endings, timestamp=times)
    return Case(episodes, [[[0.55, 0.45]]], [value], logged)


def selected(case, condition):
    """The case as a CSV file, read with a `--where`."""
    # The benchmark runs this module's controls on an earlier revision too, which lacks these.
    from rollbeam.episodes.expressions.predicate import Where
    from tests.support.sources import read_source

    old = case.episodes
    last = spans(old.first_t + 1, old.lengths) == np.repeat(old.lengths, old.lengths)
    columns = {name: old.column(name) for name in ("obs", "actions", "rewards", "action_logp")}
    columns |= {"eps_id": np.repeat(old.ids, old.lengths), "t": old.t}
    columns |= {
        name: last & np.repeat(getattr(old, name), old.lengths) for name in ("terminated", "truncated")
    }
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.csv.write_csv(pa.table(columns), path := Path(folder, "steps.csv"))
        return replace(case, episodes=concat(read_source(path, where=Where.parse(condition)).episodes))


def filtered_purchases(rng):
    def pay(rng, means):
        prices = np.where(means > 3, 10, 11)
        return prices * clicks(rng, means / prices)

    return selected(bandit(rng, 4000, (0.5, 0.5), (0.3, 0.7), (3.3, 2.97), pay=pay), "return > 0")


def long_open_episodes(rng):
    """A few users never leave, so their episodes are open. They are too few to matter by their number."""
    case = bandit(rng, 4000, (0.5, 0.5), (0.501, 0.499), (1.0, 1.0), pay=spread)
    loyal = rng.binomial(4000, 0.002)
    lengths, old = np.concatenate([np.ones(4000 - loyal, np.int64), np.full(loyal, 100)]), case.episodes
    actions = rng.integers(0, 2, lengths.sum())
    endings = np.where(lengths == 1, Ending.TERMINATED, Ending.OPEN)
    rewards = np.resize(old.rewards, len(actions))
    episodes = rows_of(rng, 0 * actions, actions, np.full(len(actions), 0.5), rewards, lengths, endings)
    return Case(episodes, case.policies, [1 + 0.002 * 149], 1 + 0.002 * 149)


def two_offers(rng, means, **extras):
    """`means` is `[row, action]`."""
    actions = rng.integers(0, 2, len(means))
    rewards = clicks(rng, means[np.arange(len(means)), actions])
    return rows_of(rng, 0 * actions, actions, np.full(len(means), 0.5), rewards, **extras)


def repeat_users(rng, users=300, variety=0.15, column="user_id", visits=19):
    user = np.repeat(np.arange(users), 1 + rng.poisson(visits * rng.lognormal(-0.5, 1, users)))
    base, taste = 0.35 + rng.uniform(-variety, variety, users), rng.uniform(-variety, variety, users)
    means = (base[:, None] + taste[:, None] * [-1, 1])[user]
    return Case(two_offers(rng, means, **{column: user}), [[[0.1, 0.9]]], [0.35], 0.35)


def few_users_differ(rng):
    """The candidate differs from the logger for 2% of the users."""
    case = repeat_users(rng, 400, visits=100)
    chosen = case.episodes.column("user_id") % 50 == 0
    case.episodes = case.episodes.with_column("obs", pa.array(1 * chosen))
    return replace(case, policies=[[[0.5, 0.5], [0.1, 0.9]]])


def daily(rng, means, truth):
    """14,000 rows over the days of `means`, which is `[day, action]`."""
    days = np.sort(rng.uniform(0, len(means), 14_000))
    episodes = two_offers(rng, means[days.astype(int)], timestamp=(NEW_YEAR + DAY * days).astype(np.int64))
    return Case(episodes, [[[0.1, 0.9]]], [np.dot([0.1, 0.9], truth)], np.mean(truth))


def day_effects(rng, variety=0.06, days=28):
    return daily(rng, 0.2 + rng.uniform(-variety, variety, (days, 2)), (0.2, 0.2))


def drift(rng):
    """The truth is the last day's."""
    means = np.stack([np.full(28, 0.2), np.maximum(0.33 - 0.008 * np.arange(28), 0.162)], axis=1)
    return daily(rng, means, means[-1])


def late_change(rng):
    means = np.repeat([[0.2, 0.25], [0.2, 0.15]], [23, 5], axis=0)
    return daily(rng, means, means[-1])


def weekends(rng):
    means = np.tile([0.2] * 5 + [0.26] * 2, 4)[:, None] + [0, 0.03]
    return daily(rng, means, means.mean(axis=0))


def best_of_20(rng):
    case = bandit(rng, 2000, np.full((20, 4), 0.25), 0.25, 0.2, np.full(20, 0.05))
    return replace(case, policies=list(np.eye(4)[rng.integers(0, 4, (20, 20))]), values=[0.2] * 20)


def overridden(rng, written=0.5):
    means = [(0.1, 0.11), (0.4, 0.41)]
    return bandit(rng, 10_000, [(0.4, 0.6), (0.6, 0.4)], (0.9, 0.1), means, (0.5, 0.5), written=written)


def temperature(rng, heat=0.7, written=1.0, column=False):
    """Answers of 200 tokens are sampled at `heat`, but all probabilities are those at `written`."""
    logits, good = np.array([1.0, 1, 0, 0]), np.array([1.0, -1, 1, -1])
    logger, claimed = special.softmax(logits / heat), special.softmax(logits / written)
    target = special.softmax((logits + 0.05 * good) / written)
    tokens, rewards = rng.choice(4, (1000, 200), p=logger), np.zeros((1000, 200))
    rewards[:, -1] = rng.normal(10 * good[tokens].mean(axis=1), 0.3)
    tokens, lengths = tokens.ravel(), np.full(1000, 200)
    episodes = rows_of(rng, 0 * tokens, tokens, claimed[tokens], rewards.ravel(), lengths, p=target[tokens])
    truth = 10 * special.softmax((logits + 0.05 * good) / heat) @ good
    return Case(episodes, ["prob:p" if column else [target]], [truth], 10 * logger @ good)


def ignored_sessions(rng):
    """The truth is the reward of a session, over the logger's mean length of one."""
    pays = np.array([0.3, 0.45])
    lengths, _, actions, (value, logged) = lifetimes(rng, 1500, (0.5, 0.5), (0.35, 0.65), (0.1, 0.3), pays)
    session, half = np.repeat(np.arange(1500), lengths), np.full(len(actions), 0.5)
    episodes = rows_of(rng, 0 * actions, actions, half, clicks(rng, pays[actions]), session_id=session)
    return Case(episodes, [[[0.35, 0.65]]], [value / 5], logged / 5)


def time_limit(rng):
    pays, logger, target, hazards = np.array([1, 1.9]), (0.5, 0.5), (0.55, 0.45), (0.03, 0.07)
    lengths, ended, actions, returns = lifetimes(rng, 2000, logger, target, hazards, pays, 20)
    value, logged = (
        r * (1 - (1 - np.dot(p, hazards)) ** 20) for r, p in zip(returns, (target, logger), strict=True)
    )
    half, endings = np.full(len(actions), 0.5), np.where(ended, Ending.TERMINATED, Ending.TRUNCATED)
    times = NEW_YEAR + DAY * spans(rng.integers(0, 60, 2000), lengths)
    episodes = rows_of(rng, 0 * actions, actions, half, pays[actions], lengths, endings, timestamp=times)
    return Case(episodes, [[target]], [value], logged)


def two_digits(rng):
    logger = rng.dirichlet(np.full(4, 4.0), 10) * 0.8 + 0.05
    target, means = rng.dirichlet(np.full(4, 2.0), 10), rng.uniform(0.1, 0.4, (10, 4))
    return bandit(rng, 10_000, logger, target, means, np.full(10, 0.1), written=logger.round(2))


def gaussians(rng, width=1.0, steps=5):
    """The logger draws from N(0, 1), and the candidate from N(0.2, width). A step pays cos(a - 1)."""
    actions = rng.normal(size=2000 * steps)
    target = stats.norm.logpdf(actions, 0.2, width)
    columns = (
        rng.normal(size=(len(actions), 3)),
        actions[:, None],
        stats.norm.pdf(actions),
        np.cos(actions - 1),
    )
    episodes = rows_of(rng, *columns, np.full(2000, steps), target=target)
    value, logged = (steps * np.exp(-(std**2) / 2) * np.cos(mean - 1) for mean, std in ((0.2, width), (0, 1)))
    return Case(episodes, ["column:target"], [value], logged)


@cache
def played_return(strength):
    rng = np.random.default_rng(1)
    return mean_return(np.concatenate([play(rng, 10_000, strength)[0] for _ in range(30)]), gamma=1)


def outlasting(rng):
    return Case(*random_logs(rng, 1000, [0.5]), [played_return(0.5)], played_return(0.0))


def many_actions(rng):
    """So many that chance leaves some out of the log."""
    target = np.linspace(0.5, 1.5, 500) / 500
    return bandit(rng, 3000, np.full(500, 1 / 500), target, np.linspace(0.1, 0.5, 500))


def four_errors(rng, rows, logger, target, rate, shares=(1.0,), pay=clicks):
    """A gain of four standard errors, up or down, from a change to the mean reward of the last action."""
    logger, target = np.broadcast_arrays(*map(np.atleast_2d, (logger, target)))
    trial, sign, lift = np.random.default_rng(0), rng.choice([-1, 1]), 0.0
    cells, ratios = np.array(shares)[:, None] * logger, target / logger
    last = np.arange(logger.shape[1]) == logger.shape[1] - 1
    for _ in range(4):  # The error depends on the lift.
        means = rate + lift * last * (ratios != 1)
        squares = np.vectorize(lambda mean: np.mean(pay(trial, np.full(50_000, mean)) ** 2))(means)
        value = np.sum(cells * ratios * means)
        variance = np.sum(cells * (ratios - 1) ** 2 * (squares - 2 * means * value + value**2))
        lift = sign * 4 * np.sqrt(variance / rows) / np.sum(cells * (ratios - 1) * last)
    return bandit(rng, rows, logger, target, means, shares, pay)


def with_columns(scenario, rng):
    """With times and repeating users, neither of which matters."""
    case = scenario(rng)
    count = case.episodes.num_steps
    columns = {
        "timestamp": NEW_YEAR + rng.integers(0, 28 * DAY, count),
        "user_id": rng.integers(0, 500, count),
    }
    for name, column in columns.items():
        case.episodes = case.episodes.with_column(name, pa.array(column))
    return case


def staying(rng):
    values = [stay_or_leave_value(0.71)], stay_or_leave_value(0.7)
    return Case(stay_or_leave(rng, 200, 0.71), ["column:target"], *values, {"gamma": 0.9})


def winning(rng):
    """Twenty steps, and a gain of about four standard errors."""
    mdp, logger, target = model_win(), np.full((3, 2), 0.5), np.tile([0.45, 0.55], (3, 1))
    return Case(mdp.play(rng, 400, logger, target), ["column:target"], [mdp.solve(target)[1]], 0.0)


TRAPS = {
    "A small segment with rare clicks": small_segment,
    "The same, with no true gain": partial(small_segment, lift=1.0),
    "The same, with 0.3% clicks": partial(small_segment, rows=50_000, rate=0.003, segment=0.1, epsilon=0.2),
    "The same, with 20% clicks": partial(small_segment, rows=10_000, rate=0.2, segment=0.2),
    "The same, with rare failures": rare_failures,
    "A random sweep of such logs": sweep,
    "An action never logged": unlogged_action,
    "An action never logged in one state": unlogged_in_a_state,
    "A segment with propensity 1": forced_segment,
    "The same, from a column": partial(as_column, forced_segment),
    "A mask that the candidate ignores": ignored_mask,
    "The same mask, from a column": partial(as_column, ignored_mask),
    "Heavy-tailed baskets": heavy_tail,
    "Lighter baskets": partial(heavy_tail, sigma=1.0),
    "Heavier baskets, in a larger log": partial(heavy_tail, rows=40_000, sigma=2.0),
    "A rare loss, with a stated range": rare_loss,
    "Active subscribers marked terminated": subscribers,
    "The same, at any time of day": partial(subscribers, jitter=1.0),
    "The same, all from one day": partial(subscribers, marked=Ending.UNKNOWN, starts=1),
    "Active subscribers marked truncated": partial(subscribers, marked=Ending.TRUNCATED),
    "Active subscribers left open": partial(subscribers, marked=Ending.OPEN),
    "Active subscribers filtered out": lambda rng: selected(subscribers(rng, Ending.TRUNCATED), "terminated"),
    "A few very long open episodes": long_open_episodes,
    "Users who come again": repeat_users,
    "Few users who come again": partial(repeat_users, users=60, column="PatientID"),
    "A change for a few such users": few_users_differ,
    "Days that differ": day_effects,
    "Days that differ less": partial(day_effects, variety=0.035),
    "A filter on the return": filtered_purchases,
    "The best of 20": best_of_20,
    "Overridden actions": overridden,
    "Overridden actions, from a column": partial(as_column, overridden),
    "Probabilities before the temperature": temperature,
    "The same tokens, from a column": partial(temperature, column=True),
    "Sessions read as single steps": ignored_sessions,
    "Drift": drift,
    "A change in the last five days": late_change,
}
CONTROLS = {
    "Users who are all alike": partial(repeat_users, variety=0.0),
    "Days that are all alike": partial(day_effects, variety=0.0),
    "Weekends that pay more": weekends,
    "Every action logged": partial(unlogged_action, logger=(0.65, 0.2, 0.1, 0.05)),
    "500 actions": many_actions,
    "Right propensities": partial(overridden, written=None),
    "Right propensities, from a column": partial(as_column, partial(overridden, written=None)),
    "The right temperature": partial(temperature, written=0.7),
    "Two-digit propensities": two_digits,
    "A time limit of 20": time_limit,
    "Subscribers followed to the end": partial(subscribers, whole=True),
    "A candidate that outlasts the logger": outlasting,
    "Gaussians": gaussians,
    "A Gaussian 1.6 times as wide": partial(gaussians, width=1.6, steps=1),
    "0.3% clicks in 30,000 rows": partial(
        bandit, rows=30_000, logger=(0.5, 0.3, 0.2), target=(0.2, 0.3, 0.5), means=0.003
    ),
    "200 short episodes": staying,
}
_EVEN = partial(four_errors, rows=10_000, logger=(0.5, 0.5), target=(0.1, 0.9), rate=0.03)
_SEGMENT = partial(
    four_errors, rows=20_000, logger=(0.8, 0.2), target=[(0.8, 0.2), (0.1, 0.9)], shares=(0.8, 0.2)
)
# Each gain is four standard errors, and rests on 100 rewards or more on each side.
GAINS = {
    "3% clicks": _EVEN,
    "3% clicks, with times and users": partial(with_columns, _EVEN),
    "20% clicks in a segment": partial(_SEGMENT, rate=0.2),
    "Normal rewards in a segment": partial(_SEGMENT, rows=3000, rate=1.0, pay=normal),
    "Log-normal baskets": partial(_EVEN, rate=0.1, pay=partial(baskets, sigma=1.0)),
    "Twenty steps": winning,
}


@dataclass
class Outcome:
    """Of the first policy in the ranking. Each of `value` and `gain` is None unless it is usable, and then
    says whether the interval holds the truth. `call` is the sign of a usable gain that excludes 0."""

    value: bool | None = None
    gain: bool | None = None
    call: int = 0
    right_sign: int = 0


def outcome(case, **options):
    ranking = case.result(**options)["ranking"]
    if not ranking:
        return Outcome()
    best = ranking[0]
    truth, gain = case.values[int(best["name"])], best["gain"]
    found = Outcome(right_sign=int(np.sign(round(truth - case.logged, 12))))
    if best["status"] == "usable":
        found.value = bool(best["low"] <= truth <= best["high"])
    if gain.get("verdict", best)["status"] == "usable":
        found.gain = bool(gain["low"] - 1e-12 <= truth - case.logged <= gain["high"] + 1e-12)
        found.call = int(gain["low"] > 0) - int(gain["high"] < 0)
    return found


def outcomes(name, runs, seed):
    """Each run has its own random stream."""
    scenario = (TRAPS | CONTROLS | GAINS)[name]
    return [
        outcome(scenario(np.random.default_rng([seed, zlib.crc32(name.encode()), n]))) for n in range(runs)
    ]
