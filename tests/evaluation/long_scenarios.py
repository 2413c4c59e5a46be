"""Simulated logs of long episodes, with known answers. Each takes a random generator and gives a `Case`."""

from functools import cache, partial

import numpy as np
from scipy import special, stats

from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.spaces import make_box
from tests.evaluation.scenarios import Case, draw

STOCKS = np.arange(20)


def episodes_of(rng, obs, actions, logp, rewards, lengths=None, limit=None):
    """From `[steps, episodes, ...]` arrays. An episode that is shorter than the `limit` terminated."""
    steps, count = rewards.shape
    lengths = np.full(count, steps) if lengths is None else lengths
    kept = np.arange(steps) < lengths[:, None]
    obs, actions, logp, rewards = (np.swapaxes(each, 0, 1)[kept] for each in (obs, actions, logp, rewards))
    return build_episodes(
        ids=[f"{start}-{number}" for start in [rng.integers(1 << 60)] for number in range(count)],
        lengths=lengths,
        endings=np.where(lengths < (limit or steps), Ending.TERMINATED, Ending.TRUNCATED),
        obs=obs,
        actions=actions,
        rewards=rewards,
        new_obs=None,
        extras={"action_logp": logp},
        spaces={"actions": make_box("float64", actions.shape[1:], -np.inf, np.inf)}
        if actions.ndim > 1
        else None,
    )


class Chain:
    """A finite task. `moves` and `pays` are `[state, action, outcome]`, and `leads` has each outcome's next
    state, or -1 for the end. `seen` is each state's observation. Policies are `[observation, action]`."""

    def __init__(self, start, moves, leads, pays, seen=None):
        self.moves, self.leads, self.pays = np.broadcast_arrays(moves, leads, pays)
        self.start, self.seen = start, np.arange(len(self.moves)) if seen is None else seen

    def value(self, policy, steps, gamma):
        values = np.zeros(len(self.moves) + 1)
        for _ in range(steps):
            q = (self.moves * (self.pays + gamma * values[self.leads])).sum(axis=2)
            values[:-1] = (policy[self.seen] * q).sum(axis=1)
        return float(values[self.start])

    def play(self, rng, count, steps, logger):
        state, rows, lengths = np.full(count, self.start), [], np.full(count, steps)
        for t in range(steps):
            action = draw(rng, logger[self.seen[state]])
            cell = state, action, draw(rng, self.moves[state, action])
            rows.append((self.seen[state], action, np.log(logger[self.seen[state], action]), self.pays[cell]))
            lengths = np.where(self.leads[cell] < 0, np.minimum(lengths, t + 1), lengths)
            state = np.maximum(self.leads[cell], 0)
        return episodes_of(rng, *map(np.array, zip(*rows, strict=True)), lengths)

    def case(self, rng, count, steps, logger, target, gamma=1.0):
        value, logged = (self.value(policy, steps, gamma) for policy in (target, logger))
        return Case(self.play(rng, count, steps, logger), [target], [value], logged, {"gamma": gamma})


def exploring(choices, epsilon, actions):
    return np.eye(actions)[choices] * (1 - epsilon) + epsilon / actions


def order_up_to(level, epsilon=0.0, stocks=STOCKS):
    return exploring(np.clip((level - stocks + 1) // 2, 0, 3).astype(int), epsilon, 4)


def inventory(seen=None):
    """An order of `a` adds 2a to the stock, and the demand is Poisson with a mean of 3."""
    stock, action, demand = np.ogrid[:20, :4, :20]
    stocked = np.minimum(19, stock + 2 * action)
    left = np.maximum(stocked - demand, 0)
    pays = 2 * (stocked - left) - (stocked - stock) - 0.1 * left - 0.5 * (action > 0)
    return Chain(5, np.append(stats.poisson.pmf(np.arange(19), 3), stats.poisson.sf(18, 3)), left, pays, seen)


LOGGER = order_up_to(6, 0.3)
CANDIDATES = {
    "a near policy": 0.97 * LOGGER + 0.03 * order_up_to(8),
    "less exploration": order_up_to(6, 0.2),
    "no exploration": order_up_to(6),
    "more stock": order_up_to(8, 0.1),
}


def stocking(rng, count, steps, target, gamma=1.0):
    return inventory().case(rng, count, steps, LOGGER, target, gamma)


def binned_stock(rng, count=1000, steps=100, width=5):
    """The stock shows only in bins, and both policies act on a bin's middle."""
    middles = np.arange(0, 20, width) + width // 2
    policies = order_up_to(6, 0.3, middles), order_up_to(8, 0.1, middles)
    return inventory(STOCKS // width).case(rng, count, steps, *policies)


def hoarding(rng, count=200, steps=1000, level=18):
    """The candidate keeps a stock that the logging policy hardly ever has."""
    return inventory().case(rng, count, steps, order_up_to(6, 0.1), order_up_to(level, 0.1))


def delayed(rng, delay=10, spread=1, size=0.1, count=200, steps=500):
    """The stock problem, but an order also costs `size` later on, spread over some steps."""
    target = order_up_to(8, 0.1)
    case, orders = stocking(rng, count, steps, target), inventory()
    orders.pays = np.broadcast_to(-size / spread * np.arange(4)[:, None], orders.pays.shape)
    delays, actions = range(delay, delay + spread), case.episodes.actions.reshape(count, steps)
    costs = size / spread * sum(np.pad(actions, ((0, 0), (each, 0)))[:, :steps] for each in delays)
    case.episodes = case.episodes.replace(rewards=case.episodes.rewards - costs.ravel())
    case.values[0] += sum(orders.value(target, steps - each, 1.0) for each in delays)
    case.logged += sum(orders.value(LOGGER, steps - each, 1.0) for each in delays)
    return case


def confounded(rng, count=200, steps=500):
    """One observation. The logging policy also sees a mood, which sways both its action and the reward."""
    mood = rng.integers(0, 2, (steps, count))
    actions = 1 * (rng.random(mood.shape) < 0.3 + 0.4 * mood)
    logp, rewards = np.log(np.where(actions == mood, 0.7, 0.3)), rng.normal(0.2 * mood)
    return Case(
        episodes_of(rng, 0 * mood, actions, logp, rewards), [[[0.1, 0.9]]], [0.1 * steps], 0.1 * steps
    )


def line_policy(x, strength):
    return special.softmax(-strength * x[:, None] * np.arange(-1, 2), axis=1)


def steering(obs):
    return {"probs": line_policy(obs[:, 0], 4.0)}


def drifting_right(obs):
    return {"probs": np.tile([0.02, 0.02, 0.96], (len(obs), 1))}


def on_the_line(rng, count, steps, policy, fatigue=0.0):
    """A point drifts along a line, and the actions push it by -1, 0 or 1. Pushing may tire it, unseen."""
    x, tired, rows = rng.normal(0, 0.5, count), np.zeros(count), []
    for _ in range(steps):
        chances = policy(x[:, None])["probs"]
        action = draw(rng, chances)
        rows.append(
            (
                x[:, None],
                action,
                np.log(chances[np.arange(count), action]),
                -(x**2) - 0.1 * (action != 1) - fatigue * tired,
            )
        )
        tired = 0.95 * tired + 0.05 * (action != 1)
        x = np.clip(0.9 * x + 0.1 * np.sin(2 * x) + 0.3 * (action - 1) + 0.05, -3, 3) + rng.normal(
            0, 0.3, count
        )
    return tuple(map(np.array, zip(*rows, strict=True)))


def gently(obs):
    return {"probs": line_policy(obs[:, 0], 0.5)}


@cache
def played(task, policy, steps, gamma, rounds=20, **settings):
    """The mean return of 5,000 episodes a round."""
    rng, discounts = np.random.default_rng(1), gamma ** np.arange(steps)
    return float(np.mean([discounts @ task(rng, 5000, steps, policy, **settings)[3] for _ in range(rounds)]))


def continuous(rng, task, logger, target, count=100, steps=500, gamma=0.99, rounds=20, **settings):
    value, logged = (played(task, each, steps, gamma, rounds, **settings) for each in (target, logger))
    episodes = episodes_of(rng, *task(rng, count, steps, logger, **settings))
    return Case(episodes, [target], [value], logged, {"gamma": gamma})


line = partial(continuous, task=on_the_line, logger=gently, target=steering)


def random_chain(rng):
    """5 to 200 states with 2 to 4 actions, each of which has 3 outcomes. Rewards and ends may be rare."""
    states, actions = int(10 ** rng.uniform(0.7, 2.3)), rng.integers(2, 5)
    shape = states, actions, 3
    reach = rng.choice([2, states])  # Short moves make a chain that mixes slowly.
    leads = (np.arange(states)[:, None, None] + rng.integers(-reach, reach + 1, shape)) % states
    leads[rng.random(shape) < rng.choice([0, 0.005])] = -1
    pays = [rng.normal(size=shape), 1.0 * (rng.random(shape) < 0.03), rng.lognormal(0, 1.5, shape)][
        rng.integers(3)
    ]
    logger = 0.8 * rng.dirichlet(np.ones(actions), states) + 0.2 / actions
    target = exploring(rng.integers(actions, size=states), rng.choice([0, 0.2, 0.6]), actions)
    chain = Chain(0, rng.dirichlet(np.ones(3), shape[:2]), leads, pays)
    return chain.case(rng, rng.choice([30, 100, 400]), 300, logger, target, rng.choice([0.98, 1.0]))


def machine():
    """A machine wears through 12 grades. It can be run, run gently or repaired. At the last it may break."""
    wear, action, outcome = np.ogrid[:12, :3, :4]
    moves = np.zeros((12, 3, 4)) + np.array([[0.6, 0.3, 0.1, 0], [0.85, 0.15, 0, 0], [0.7, 0.2, 0.1, 0]])
    moves[11, :2] = 0.98, 0, 0, 0.02
    leads = np.where(outcome == 3, -1, np.where(action == 2, outcome, np.minimum(wear + outcome, 11)))
    return Chain(0, moves, leads, np.where(action == 2, -3.0, (2 - 0.7 * action) * (1 - wear / 14)))


def repairing(rng):
    grades = np.arange(12)
    logger = np.where(grades[:, None] < 7, [0.6, 0.35, 0.05], [0.4, 0.35, 0.25])
    return machine().case(rng, 300, 600, logger, exploring(np.digitize(grades, [3, 6]), 0.05, 3))


def queueing(rng, count=40, steps=5000):
    """A queue of up to 30, served slowly, fast or very fast, at a cost for speed and for waiting."""
    waiting, speed, change = np.ogrid[:31, :3, :3]
    served = np.array([0.3, 0.5, 0.7])[:, None]
    moves = np.hstack([served * 0.6, served * 0.4 + (1 - served) * 0.6, (1 - served) * 0.4])
    queue = Chain(0, moves, np.clip(waiting + change - 1, 0, 30), -0.2 * waiting - 0.5 * speed**2)
    return queue.case(
        rng, count, steps, np.full((31, 3), 1 / 3), exploring(np.digitize(np.arange(31), [1, 5]), 0.1, 3)
    )


def on_a_spring(rng, count, steps, policy):
    """A damped mass, with a position and a speed, that noise shakes and a continuous force holds."""
    state, rows = rng.normal(0, 0.5, (count, 2)), []
    for _ in range(steps):
        chosen = policy(state)
        noise = rng.normal(size=count) * ("mean" in chosen)
        force, (x, speed) = chosen.get("mean", chosen.get("actions"))[:, 0] + 0.6 * noise, state.T
        rows.append((state, force[:, None], stats.norm.logpdf(noise) - np.log(0.6), -(x**2) - 0.1 * force**2))
        speed = 0.85 * speed - 0.2 * np.sin(x) - 0.05 * x + 0.25 * np.tanh(force) + rng.normal(0, 0.15, count)
        state = np.stack([x + 0.3 * speed + rng.normal(0, 0.05, count), speed], axis=1)
    return tuple(map(np.array, zip(*rows, strict=True)))


def loosely(obs):
    return {"mean": -0.2 * obs[:, 1:], "log_std": np.full((len(obs), 1), np.log(0.6))}


def firmly(obs):
    """Deterministic, as TD3's policies are."""
    return {"actions": -0.3 * obs[:, :1] - 0.8 * obs[:, 1:]}


def in_a_room(rng, count, steps, policy):
    """A room's and a wall's temperature, less the wanted one. A heater is off, low or high."""
    state, rows = rng.normal(-1, 1, (count, 2)), []
    for _ in range(steps):
        action = draw(rng, chances := policy(state)["probs"])
        room, wall = state.T
        pay = -np.log1p(room**2) - 0.15 * action**2 + rng.normal(0, 0.1, count)
        rows.append((state, action, np.log(chances[np.arange(count), action]), pay))
        room = room + 0.15 * (wall - room) + 0.5 * action - 0.4 - 0.1 * room + rng.normal(0, 0.25, count)
        state = np.stack([room, 0.9 * wall + 0.08 * state[:, 0] + rng.normal(0, 0.1, count)], axis=1)
    return tuple(map(np.array, zip(*rows, strict=True)))


def carelessly(obs):
    return {"probs": np.tile([0.4, 0.35, 0.25], (len(obs), 1))}


def by_thermostat(obs):
    return {"probs": exploring(np.digitize(-obs[:, 0], [-0.3, 0.9]), 0.1, 3)}


def random_control(rng, count=150, steps=200, gamma=0.99):
    """A stable system of 1 to 4 numbers, with 1 or 2 forces. Forces and costs may have kinks or jumps."""
    numbers, forces = rng.integers(1, 5), rng.integers(1, 3)
    turn = np.linalg.qr(rng.normal(size=(numbers, numbers)))[0]
    decay = 0.6 * np.eye(numbers) + rng.uniform(0.1, 0.33) * turn
    push, noise = rng.normal(0, 0.3, (forces, numbers)), rng.uniform(0.05, 0.3)
    bend = [np.positive, np.tanh, np.sin, lambda a: a.clip(-0.7, 0.7), lambda a: a * (np.abs(a) > 0.3)][
        rng.integers(5)
    ]
    cost = [np.square, np.abs, lambda x: 1 - np.exp(-4 * x * x), lambda x: np.abs(x) > 0.3][rng.integers(4)]
    gains, width = (
        -rng.uniform(0.3, 2) * push.T + rng.normal(0, 0.1, (numbers, forces)),
        rng.choice([0, 0.2, 0.5]),
    )

    def play(rng, count, gains, width):
        x, rows = rng.normal(0, 0.4, (count, numbers)), []
        for _ in range(steps):
            force = np.tanh(x @ gains) + width * (draws := rng.normal(size=(count, forces)))
            logp = -(draws**2 / 2 + np.log((width or 1) * np.sqrt(2 * np.pi))).sum(axis=1)
            rows.append((x, force, logp, -cost(x).mean(axis=1) - 0.1 * (force**2).sum(axis=1)))
            x = x @ decay + 0.05 * np.sin(3 * x) + bend(force) @ push + rng.normal(0, noise, x.shape)
        return tuple(map(np.array, zip(*rows, strict=True)))

    def candidate(obs):
        mean = np.tanh(obs @ gains)
        return {"mean": mean, "log_std": np.full(mean.shape, np.log(width))} if width else {"actions": mean}

    logger = 0.3 * gains, 0.6
    value, logged = (
        float(np.mean(gamma ** np.arange(steps) @ play(rng, 3000, *each)[3]))
        for each in ((gains, width), logger)
    )
    return Case(episodes_of(rng, *play(rng, count, *logger)), [candidate], [value], logged, {"gamma": gamma})


spring = partial(continuous, task=on_a_spring, logger=loosely, target=firmly, count=150, steps=300, gamma=1.0)

INVENTORY = {
    f"Inventory, {steps:,} steps, {name}": partial(stocking, count=count, steps=steps, target=target)
    for count, steps in ((1000, 100), (200, 1000))
    for name, target in CANDIDATES.items()
}
DISCOUNTED = {
    f"Inventory, gamma {gamma}": partial(
        stocking, count=1000, steps=200, target=order_up_to(6, 0.15), gamma=gamma
    )
    for gamma in (0.9, 0.95)
}
CONTINUOUS = {
    "A point on a line": line,
    "A spring and a deterministic force": spring,
}
VARIED = {"Random control tasks": random_control, "Random chains": random_chain}
# No rule or constant was chosen on these.
UNTUNED = {
    "A machine that may break, 600 steps": repairing,
    "A queue, 5,000 steps": queueing,
    "A thermostat, 400 steps": partial(
        continuous, task=in_a_room, logger=carelessly, target=by_thermostat, steps=400, gamma=1.0
    ),
}
LONG_TRAPS = {
    "Stock in bins of 5, 100 steps": binned_stock,
    "Stock in bins of 5, 1,000 steps": partial(binned_stock, count=200, steps=1000),
    "Stock in bins of 2": partial(binned_stock, width=2),
    "A cost that comes 10 steps late": partial(delayed, size=0.5),
    "A cost that is spread over 20 steps": partial(delayed, delay=3, spread=20, size=0.5),
    "A logging policy that sees more": confounded,
    "A stock that is never logged": hoarding,
    "A stock that is seldom logged": partial(hoarding, count=1000, steps=100, level=13),
    "A point that tires unseen": partial(line, fatigue=0.5),
    "A point that leaves the logged states": partial(line, logger=steering, target=drifting_right),
}
