"""The targets, each beside what the stored figures give."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.peers import tables
from benchmarks.peers.commands import GROWING
from benchmarks.peers.results import Results, median
from benchmarks.peers.tasks import TITLES

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "over": operator.gt, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    """`measured` is None until both sides have run. `by_cpu` is the same ratio of rates in CPU time."""

    part: str
    measure: str
    case: str
    relation: str
    bound: float
    measured: float | None
    by_cpu: float | None = None

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not run"
        return "met" if _RELATIONS[self.relation](self.measured, self.bound) else "missed"


def best(
    results: Results, part: str, case: str, name: str, key: str, pick: Callable[..., float] = max
) -> float | None:
    """A contender's median. A `name` that ends with a slash picks among that side's variants."""
    found = results.of(part).get(case, {})
    chosen = [each for each in found if each == name or (name.endswith("/") and each.startswith(name))]
    return pick((median(found[each], key) for each in chosen), default=None)


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or bottom is None else top / bottom


def _ratios(results: Results, part: str, case: str, top: str, bottom: str) -> list[float | None]:
    """Of two contenders' rates, in wall time and in CPU time."""
    return [
        _ratio(*(best(results, part, case, name, key) for name in (top, bottom)))
        for key in ("rate", "cpu_rate")
    ]


def _speed_targets(results: Results) -> Iterator[Target]:
    for part, measure, top, bottom, relation, bounds in (
        ("write", "Rate over bare pyarrow's", "rollbeam", "floor", "at least", (0.85, 0.85, 1)),
        ("write", "Rate over tuned RLlib's", "rollbeam", "rllib", "at least", (60, 30, 15)),
        ("record", "Rate over the bare environment's", "rollbeam", "floor", "at least", (0.35, 0.9, 0.9)),
        ("live", "Time over the bare loop's", "floor", "rollbeam", "at most", (1.4, 1.08, 1.08)),
        ("read", "Rate over bare pyarrow's", "rollbeam", "floor", "at least", (0.7, 0.7, 0.7)),
        ("read", "Rate over Minari's best", "rollbeam", "minari/", "over", (1, 1, 2)),
        ("packed", "Rate over RLlib's reader's", "rollbeam", "rllib", "at least", (20, 20, 5)),
    ):
        for task, bound in zip(TITLES, bounds, strict=True):
            ratios = _ratios(results, part, task, top, bottom)
            yield Target(part, measure, TITLES[task], relation, bound, *ratios)
    for task in ("cartpole", "halfcheetah"):
        _, by_cpu = _ratios(results, "read", task, "rollbeam", "floor")
        yield Target("read", "Rate over bare pyarrow's, in CPU time", TITLES[task], "at least", 0.8, by_cpu)


def _conversion_targets(results: Results) -> Iterator[Target]:
    for case, floor in (("parquet", "bare pyarrow"), ("csv", "DuckDB")):
        ratios = _ratios(results, "convert", case, "rollbeam", "floor")
        yield Target("convert", f"Rate over {floor}'s", tables.TITLES[case], "at least", 0.5, *ratios)
    each = _ratio(best(results, "convert", "backfill", "rollbeam", "seconds"), tables.BACKFILL_FILES / 1000)
    yield Target("convert", "Milliseconds a file", tables.TITLES["backfill"], "at most", 5, each)


def _size_targets(results: Results) -> Iterator[Target]:
    def ratio(task: str, *names: str) -> float | None:
        return _ratio(*(best(results, "bytes", task, name, "bytes_per_row", min) for name in names))

    for measure, *names in (
        ("Full layout over RLlib's best", "rollbeam/full", "rllib/"),
        ("Full layout over RLlib's zstd rows", "rollbeam/full", "rllib/rows, zstd"),
        ("Compact layout over RLlib's best", "rollbeam/compact", "rllib/"),
        ("Compact layout over Minari's best", "rollbeam/compact", "minari/"),
    ):
        for task, title in TITLES.items():
            yield Target("bytes", measure, title, "under", 1, ratio(task, *names))
    for measure, peer in (("RLlib's best", "rllib/"), ("RLlib's default rows", "rllib/packed, snappy")):
        measured = ratio("pong", "rollbeam/full", peer)
        yield Target("bytes", f"Full layout over {measure}", "Pong", "at most", 0.25, measured)
    size = best(results, "bytes", "pong", "rollbeam/full", "bytes_per_row", min)
    yield Target("bytes", "Bytes a row with default options", "Pong", "at most", 45, size)


def targets(results: Results) -> Iterator[Target]:
    def pair(part: str, case: str, key: str, *names: str) -> list[float | None]:
        return [best(results, part, case, name, key) for name in names]

    yield from _speed_targets(results)
    yield from _conversion_targets(results)
    yield from _size_targets(results)
    cpu = _ratio(*pair("estimators", "synthetic", "cpu", "rollbeam", "scope-rl"))
    yield Target("estimators", "CPU time over SCOPE-RL's", "A million steps", "at most", 0.5, cpu)
    gain = _ratio(*pair("workers", "record", "seconds", "rollbeam/one", "rollbeam/two"))
    yield Target("workers", "Rate of two over one's", "record", "at least", 1.7, gain)
    for measure, key, bound in (("Time", "seconds", 11), ("Memory", "peak", 1.3)):
        for command in GROWING:
            grown = _ratio(*pair("growth", command, key, "rollbeam/10x", "rollbeam/1x"))
            yield Target("growth", f"{measure} for ten times the data", command, "at most", bound, grown)
    for case, command, floor, title, bound in (
        ("help", "--help", "floor", "bare Python", 0.3),
        ("readme", "record", "floor/", "importing Beam", 0.7),
        ("readme", "evaluate", "floor/", "importing Beam", 0.7),
    ):
        ours, bare = pair("startup", case, "seconds", f"rollbeam/{command}", floor)
        added = None if ours is None or bare is None else ours - bare
        yield Target("startup", f"Seconds more than {title}", command, "at most", bound, added)
    for measure, key in (
        ("Beam modules imported", "beam_modules"),
        ("Needs data pages (1 is yes)", "needs_pages"),
    ):
        found = best(results, "startup", "inspect", "rollbeam/inspect", key)
        yield Target("startup", measure, "inspect", "at most", 0, found)
