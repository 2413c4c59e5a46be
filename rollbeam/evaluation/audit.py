"""Auditing the logged propensities and each policy's support, from sums over single steps.

If the propensities are right, then among any steps picked without regard to their actions, one over the
propensity adds up to at most the number of steps for each action. If a policy is supported too, its ratios
average 1 there. Unlike the mean weight, these sums stay precise however long the episodes are.
"""

import math
from collections.abc import Collection, Iterator, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.acting.policies.base import Prediction
from rollbeam.acting.policies.distributions import Categorical, Chosen
from rollbeam.acting.policies.model import MASK as MASK_KEY
from rollbeam.acting.space_leaves import flat, integer_range, is_continuous, is_declared, value_counts
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array, natural_key
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, leaf_spaces, named_members
from rollbeam.estimators.diagnostics import NEGLIGIBLE_GAP, STANDARD_ERRORS
from rollbeam.estimators.periods import KeyedSums
from rollbeam.evaluation.clusters import hashed
from rollbeam.evaluation.inputs import MASK, is_calendar, matching

# A logit this far below the largest is a mask: no log would ever show that action.
_NEVER = 30.0
_CERTAIN = 1e-6  # A log-probability this near 0 is one of 1.
_MOST_LISTED_ACTIONS = 1 << 16
# The rows of `terms`. From GAPS on each policy has two: its ratios less 1, and their squares.
STEPS, INVERSES, SQUARED_INVERSES, GAPS = range(4)
TIME = "the time"
_MOST_CELLS, _SAMPLED_STEPS = 1 << 15, 1 << 16
_MOST_FEATURES, _LARGEST_LEAF = 16, 64
_MOST_PARTS = 256
_LARGEST_LOG = 100.0
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread an episode's steps evenly.
_FALSE_ALARM = 0.002  # For each of three kinds of partition: none, by state, and by the ranges of features.
_QUANTILES = 8
_FEWEST_EXPECTED, _FEWEST_IN_STATE = 5, 10
_MANY_RARE_ACTIONS, _MANY_WANTED_STEPS = 3, 20
_FEWEST_STEPS, _VARYING_SHARE = 1000, 0.1
_SECOND_DIGIT = 0.005
_ROUNDING = 1e-6
_LARGEST_PLAIN_CODE = 2**32  # A larger state or action is a hash.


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

    def choose(self, actions: pa.Array) -> None:
        """Instead of its predictions, the one action that it takes in each row."""
        ((_, codes),) = features_of(actions, self._choices.space, "")
        self._actions, self._masses = [code_of([codes])], [1.0 - self._choices.forced]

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


def terms(logp: Array, log_ratios: Sequence[Array]) -> list[Array]:
    """The audit's terms for each step, from its logged log-probability and each policy's log-ratio."""
    inverses = np.clip(logp, -_LARGEST_LOG, _LARGEST_LOG)
    np.exp(np.negative(inverses, out=inverses), out=inverses)
    found = [np.ones(len(logp)), inverses, inverses * inverses]
    for gaps in (np.minimum(each, _LARGEST_LOG) for each in log_ratios):
        np.exp(gaps, out=gaps)
        gaps -= 1
        found += [gaps, gaps * gaps]
    return found


class StepSums:
    """Sums of `terms` by state and action, and a sample of the steps. Read them after `compact`.

    Attributes:
        cells: The sums. If there are too many pairs every state is 0, and if too many actions those are too.
        sample: The steps with the least hashes. It has their features by name, and `/action`, `/logp` and
            for policy N its log-ratio in `/N`.
        ruled_out: By policy, its probability of actions that the log excludes, summed over steps.
        wanted: By policy, the rest of its probability, summed for each action.
        two_digits: Every propensity is a multiple of 0.01, so they may have been rounded.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.by_state = self.by_action = self.two_digits = True
        self.has_nonzero_logp = self.is_density = self.has_mask = False
        self.cells: list[KeyedSums] = []
        self.sample: list[pa.Table] = []
        self.ruled_out: Array | float = 0.0
        self.wanted: dict[int, list[KeyedSums]] = {}
        self._greatest_hash = np.uint64(2**64 - 1)

    def add_ratios(
        self,
        episodes: Episodes,
        choices: LoggedChoices,
        logp: Array,
        log_ratios: Sequence[Array],
        times: Array | None,
    ) -> None:
        summed = terms(logp, log_ratios)
        self.has_nonzero_logp = self.has_nonzero_logp or bool(logp.any())
        if self.two_digits:
            hundredths = 100 / summed[INVERSES]
            self.two_digits = bool(np.abs(hundredths - hundredths.round()).max() < 1e-4 < hundredths.min())
        features = dict(features_of(episodes.steps["obs"], episodes.spec.observation, "obs"))
        states = actions = masks = np.zeros(len(logp), np.int64)
        if choices.barred is not None:
            patterns = combined(*np.packbits(choices.barred, axis=1).T).view(np.int64)
            masks = np.where(choices.barred.any(axis=1), patterns, 0)
        if self.by_state and features and len(logp) > _MOST_CELLS:  # Continuous states show at once.
            first = np.sort(code_of([values[: _MOST_CELLS + 1024] for values in features.values()]))
            self.by_state = bool(np.count_nonzero(first[1:] != first[:-1]) < _MOST_CELLS)
        if self.by_state:
            states = code_of(list(features.values())) + masks if features else masks
        if choices.is_discrete and self.by_action:
            parts = [values for _, values in features_of(episodes.steps["actions"], choices.space, "")]
            actions = code_of(parts) if parts else actions
        self.cells.append(KeyedSums.of([states, actions], summed))
        t = episodes.t
        hashes = t.view(np.uint64) * _GOLDEN
        hashes += np.repeat(hash_ids(episodes.id_column), episodes.lengths)
        rows = np.flatnonzero(hashes <= self._greatest_hash)
        if len(rows) > _SAMPLED_STEPS:
            self._greatest_hash = np.partition(hashes[rows], _SAMPLED_STEPS - 1)[_SAMPLED_STEPS - 1]
            rows = np.flatnonzero(hashes <= self._greatest_hash)
        features = dict(list(features.items())[:_MOST_FEATURES]) | {"the step": t}
        sampled = {name: values[rows].astype(np.float64) for name, values in features.items()}
        if choices.barred is not None:
            sampled["the mask"] = np.where(masks[rows], masks[rows], np.nan)
        if times is not None:  # An episode's own clock may depend on its actions.
            sampled[TIME] = np.where(is_calendar(times[rows]), times[rows], np.nan)
        own = {
            "hash": hashes,
            "action": actions,
            "logp": logp,
            **{str(n): each for n, each in enumerate(log_ratios)},
        }
        self.sample.append(pa.table(sampled | {f"/{name}": values[rows] for name, values in own.items()}))

    def add_coverage(
        self, choices: LoggedChoices, ruled_out: Array, wanted: Sequence[KeyedSums | None]
    ) -> None:
        self.steps += len(choices.forced)
        self.is_density |= not choices.is_discrete
        self.has_mask |= choices.barred is not None
        self.ruled_out = self.ruled_out + ruled_out
        for position, sums in enumerate(wanted):
            if sums is not None:
                self.wanted.setdefault(position, []).append(sums)
        self.compact(only_if_large=True)

    def merge(self, other: "StepSums") -> None:
        self.steps, self.ruled_out = self.steps + other.steps, self.ruled_out + other.ruled_out
        self.by_state &= other.by_state
        self.by_action &= other.by_action
        self.two_digits &= other.two_digits
        self.has_nonzero_logp |= other.has_nonzero_logp
        self.is_density |= other.is_density
        self.has_mask |= other.has_mask
        self.cells += other.cells
        self.sample += other.sample
        for position, parts in other.wanted.items():
            self.wanted.setdefault(position, []).extend(parts)
        self.compact(only_if_large=True)

    def compact(self, *, only_if_large: bool = False) -> None:
        """Join each list of parts into one."""

        def is_due(parts: Sequence[Sized], most: int) -> bool:
            is_large = len(parts) > _MOST_PARTS or sum(map(len, parts)) > 2 * most
            return bool(parts) and (is_large or not only_if_large)

        if is_due(self.cells, _MOST_CELLS):
            cells = self._within_limits(KeyedSums.joined(self.cells))
            self.by_state &= len(cells) <= _MOST_CELLS
            cells = self._within_limits(cells)
            self.by_action &= len(cells) <= _MOST_CELLS
            self.cells = [self._within_limits(cells)]
        if is_due(self.sample, _SAMPLED_STEPS):
            sample = pa.concat_tables(self.sample, promote_options="default")
            if len(sample) > _SAMPLED_STEPS:
                hashes = sample["/hash"].to_numpy()
                self._greatest_hash = np.partition(hashes, _SAMPLED_STEPS - 1)[_SAMPLED_STEPS - 1]
                sample = sample.filter(hashes <= self._greatest_hash)
            self.sample = [sample.combine_chunks()]
        for position, parts in self.wanted.items():
            if is_due(parts, max(_MOST_CELLS, len(parts[0]))):
                self.wanted[position] = [KeyedSums.joined(parts)]

    @property
    def propensities_vary(self) -> bool:
        """Whether an action often has different propensities in one state, as under several policies."""
        if not (self.cells and self.by_state and self.by_action) or self.is_density:
            return False
        steps, inverses, squares = self.cells[0].sums[:GAPS]
        return bool(steps @ (steps * squares > 1.01 * inverses**2) > _VARYING_SHARE * self.steps)

    def _within_limits(self, cells: KeyedSums) -> KeyedSums:
        kept = np.array([[self.by_state], [self.by_action]])
        return cells if kept.all() else KeyedSums.of(cells.keys * kept, cells.sums)


def features_of(
    column: pa.Array, space: Space, name: str, largest: int = _LARGEST_LEAF
) -> Iterator[tuple[str, Array]]:
    """Each number or text of a column, by name. Images and other large tensors are passed over."""
    if isinstance(space, DictOf | TupleOf):
        for key, member in named_members(space):
            yield from features_of(pc.struct_field(column, [key]), member, f"{name}.{key}", largest)
    elif not isinstance(space, Tensor):
        yield name, hashed(column).view(np.int64)
    elif 0 < space.size <= largest:
        for place, values in enumerate(flat(np.ma.getdata(decode(column, space))).T):
            yield f"{name}[{place}]" if space.shape else name, values


def code_of(features: Sequence[Array]) -> Array:
    """One int64 for each row's values. A single integer stands for itself."""
    if len(features) == 1 and features[0].dtype.kind in "biu":
        return features[0].astype(np.int64, copy=False)
    # Adding zero turns -0.0 into 0.0.
    bits = (
        each if each.dtype.kind != "f" else (each.astype(float) + 0.0).view(np.uint64) for each in features
    )
    return combined(*bits).view(np.int64)


@dataclass(frozen=True)
class Support:
    """How well the logged steps cover one policy. Shares are of its actions, on an average step."""

    ruled_out: float  # The share that is known not to be covered.
    missing: float  # That, or what the ratios lack if it is clearly more.
    has_mask: bool
    mean_ratio: float = 1.0
    certain_gap: float = 0.0  # `mean_ratio - 1` where chance cannot explain it, and otherwise 0.
    is_constant: bool = False  # Every step has the same ratio.
    is_density: bool = False
    surplus: str | None = None  # In words, a mean ratio that is too large and where it is.


class _Partition:
    """Sums by group of steps and by action. `level` is its share of the chance of a false alarm."""

    def __init__(self, cells: KeyedSums, places: dict[int, str], level: float = 1.0) -> None:
        self.actions, self.sums, self._places, self.level = cells.keys[1], cells.sums, places, level
        # `owners` has each cell's group, and `totals` each group's sums.
        self._groups, starts, self.owners = np.unique(cells.keys[0], return_index=True, return_inverse=True)
        self.totals = np.add.reduceat(cells.sums, starts, axis=1)

    def place(self, position: int) -> str:
        group = int(self._groups[position])
        state = f" where obs is {group}" if abs(group) < _LARGEST_PLAIN_CODE else " in one state"
        return self._places.get(group, state)


def audit(by_logger: Collection[StepSums], policies: int) -> tuple[str | None, list[Support]]:
    """Check the logged propensities. Returns their fault, if one shows, and each policy's support.

    A policy is covered as well as the best of the logging policies with enough steps covers it.
    """
    enough = min(_FEWEST_STEPS, max(each.steps for each in by_logger))
    problems, supports = zip(
        *(_audit(each, policies) for each in by_logger if each.steps >= enough), strict=True
    )
    best = [min(own, key=lambda support: support.missing) for own in zip(*supports, strict=True)]
    return next(filter(None, problems), None), best


def _audit(steps: StepSums, policies: int) -> tuple[str | None, list[Support]]:
    steps.compact()
    ruled_out = np.broadcast_to(steps.ruled_out / steps.steps, policies).tolist()
    if not steps.cells:
        return None, [Support(share, share, steps.has_mask) for share in ruled_out]
    (cells,), problem = steps.cells, None
    partitions = [_Partition(KeyedSums.of([0 * cells.keys[0], cells.keys[1]], cells.sums), {0: ""})]
    partitions += [_Partition(cells, {})] if steps.by_state else []
    partitions += _by_features(steps, policies)
    # A column with one action throughout is a placeholder, and says nothing of what was chosen.
    if len(partitions[0].actions) > 1:
        problem = next(filter(None, (_too_frequent(each, steps.two_digits) for each in partitions)), None)
    return problem, [_support(steps, position, share, partitions) for position, share in enumerate(ruled_out)]


def _by_features(steps: StepSums, policies: int) -> Iterator[_Partition]:
    """The sample by each feature's eighths, quarters and halves."""
    (sample,) = steps.sample
    names = sorted(name for name in sample.column_names if not name.startswith("/"))
    features = {name: np.fmax(sample[name].to_numpy(), -np.inf) for name in names}  # NaN comes first.
    features = {name: values for name, values in features.items() if values.min() < values.max()}
    actions = sample["/action"].to_numpy() * steps.by_action
    summed = terms(sample["/logp"].to_numpy(), [sample[f"/{n}"].to_numpy() for n in range(policies)])
    for name, values in features.items():
        ordered, ranges = np.sort(values), np.zeros(len(values), np.int8)
        # A value on an edge gets a range to itself, so that a common one hides no rare neighbour.
        for edge in ordered[np.arange(1, _QUANTILES) * len(values) // _QUANTILES]:
            ranges += values > edge
            ranges += values >= edge
        finest = KeyedSums.of([ranges.astype(np.int64), actions], summed)
        for width in (1, 4, 8):
            cells = KeyedSums.of([finest.keys[0] // width, finest.keys[1]], finest.sums)
            ends = np.cumsum(np.bincount(cells.keys[0], cells.sums[STEPS])).astype(np.int64)
            places = {
                group: _range_in_words(name, ordered[start], ordered[end - 1])
                for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
                if start < end
            }
            yield _Partition(cells, places, 1 / (3 * len(features)))


def _range_in_words(name: str, low: float, high: float) -> str:
    label = name if name.isprintable() else repr(name)
    if name == TIME or not max(abs(low), abs(high)) < 2**53:
        return f" for some values of {label}"
    return f" where {label} is " + (f"{low:.6g}" if low == high else f"from {low:.6g} to {high:.6g}")


def _too_frequent(partition: _Partition, two_digits: bool) -> str | None:
    """Whether an action comes more often than its propensities allow. A mask only ever makes one rarer."""
    from scipy.special import chdtrc, ndtr

    sums, steps = partition.sums, partition.totals[STEPS, partition.owners]
    excess = sums[INVERSES] - two_digits * _SECOND_DIGIT * sums[SQUARED_INVERSES] - steps
    errors = np.sqrt(np.maximum(sums[SQUARED_INVERSES] - sums[INVERSES], 1.0))
    scores = np.where(excess > NEGLIGIBLE_GAP * steps, excess / errors, 0.0)
    chance = len(scores) * ndtr(-scores.max())
    if (pooled := steps * sums[STEPS] / sums[INVERSES] >= _FEWEST_EXPECTED).sum() > 2:
        # Many small errors show in the squares. By chance, one of these has mean 0.5 and variance 1.25.
        chance = min(chance, chdtrc(0.4 * pooled.sum(), scores[pooled] @ scores[pooled] / 1.25))
    if 2 * chance >= _FALSE_ALARM * partition.level:
        return None
    worst = int(scores.argmax())
    code = int(partition.actions[worst])
    action = f"action {code}" if abs(code) < _LARGEST_PLAIN_CODE else "one action"
    return (
        f"The propensities do not fit the logged actions: {action} comes "
        f"{sums[INVERSES, worst] / steps[worst] - 1:.0%} more often than they allow"
        f"{partition.place(partition.owners[worst])}. Log each action's probability as it was really chosen, "
        "after any override, temperature or exploration."
    )


def _support(steps: StepSums, position: int, ruled_out: float, partitions: Sequence[_Partition]) -> Support:
    row = GAPS + 2 * position
    gap, squared_gap = (partitions[0].totals[row : row + 2, 0] / steps.steps).tolist()
    variance = max(0.0, squared_gap - gap**2)
    chance_gap = STANDARD_ERRORS * math.sqrt(variance / steps.steps)
    certain_gap = gap if abs(gap) > max(chance_gap, _ROUNDING) else 0.0
    if steps.by_action and position in steps.wanted:
        unseen = _never_logged(steps.wanted[position][0], partitions[0]) / steps.steps
        ruled_out += min(unseen, max(0.0, chance_gap - gap - ruled_out))  # No more than the ratios allow.
    if steps.by_state and not steps.is_density:
        ruled_out = max(ruled_out, _closed_off(partitions[1], row) / steps.steps)
    uneven = [_uneven_ratios(partition, row, steps.two_digits) for partition in partitions[1:]]
    lacking = max([-certain_gap, *(share for share, _ in uneven)])
    return Support(
        ruled_out=ruled_out,
        missing=lacking if lacking > ruled_out + min(chance_gap, ruled_out / 2) + _ROUNDING else ruled_out,
        has_mask=steps.has_mask,
        mean_ratio=1 + gap,
        certain_gap=certain_gap,
        is_constant=gap > -1 and variance <= 1e-8 * (1 + gap) ** 2,
        is_density=steps.is_density,
        surplus=next(filter(None, (surplus for _, surplus in uneven)), None),
    )


def _never_logged(wanted: KeyedSums, overall: _Partition) -> float:
    """A policy's probability, summed over steps, of actions that are nowhere in the log."""
    masses = wanted.sums[0, ~np.isin(wanted.keys[0], overall.actions)]
    # Where several actions came just once, chance has left out others, whose like make up for them.
    if (overall.sums[STEPS] == 1).sum() >= _MANY_RARE_ACTIONS:
        masses = masses[masses >= _MANY_WANTED_STEPS]
    return float(masses.sum())


def _closed_off(states: _Partition, row: int) -> float:
    """A policy's probability, summed over steps, of actions that the logger does not have in that state.

    That is known where both policies are fixed in the state, and its logged propensities add up to 1.
    """
    means, steps = states.sums / states.sums[STEPS], states.totals[STEPS]
    propensities, ratios = 1 / means[INVERSES], 1 + means[row]
    spreads = means[SQUARED_INVERSES] * propensities**2 - 1 + means[row + 1] - means[row] ** 2
    logged, covered, spread = (
        np.bincount(states.owners, each) for each in (propensities, propensities * ratios, spreads)
    )
    closed = (np.abs(logged - 1) < 1e-4) & (spread < 1e-9) & (steps >= _FEWEST_IN_STATE)
    return float(steps @ np.where(closed & (covered < 1 - 1e-3), 1 - covered, 0.0))


def _uneven_ratios(partition: _Partition, row: int, two_digits: bool) -> tuple[float, str | None]:
    """The share of ratio that some groups clearly lack, and where one clearly has too much."""
    from scipy.special import ndtri

    sums, (steps, gaps, squares) = partition.sums, partition.totals[[STEPS, row, row + 1]]
    if len(steps) < 2:
        return 0.0, None
    rounding: Array = _SECOND_DIGIT * np.bincount(
        partition.owners, (sums[row] / sums[STEPS] + 1) * sums[INVERSES]
    )
    # A small group may just have missed its rare large ratios, so it is given the variance of all.
    errors = np.sqrt(np.maximum(squares, steps * squares.sum() / steps.sum()))
    limit = max(-ndtri(_FALSE_ALARM * partition.level / (2 * len(steps))), STANDARD_ERRORS)
    clear = np.abs(gaps) - two_digits * rounding > np.maximum(limit * errors, NEGLIGIBLE_GAP * steps)
    gaps = np.where(clear, gaps, 0.0)
    worst = int(gaps.argmax())
    surplus = (
        f"{1 + gaps[worst] / steps[worst]:.3g} and not 1{partition.place(worst)}" if gaps[worst] > 0 else None
    )
    return float(-gaps[gaps < 0].sum() / steps.sum()), surplus
