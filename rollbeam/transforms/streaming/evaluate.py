"""Off-policy evaluation for each window of the input."""

# Beam finds state and timers in the defaults of arguments.
# ruff: noqa: B008

import logging
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import (
    FixedWindows,
    GlobalWindows,
    SlidingWindows,
    TimestampedValue,
    WindowFn,
)
from apache_beam.typehints import KV
from apache_beam.utils.timestamp import Timestamp

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import UsageError
from rollbeam.evaluation import windows
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.windows import Joining, WindowSums
from rollbeam.io.steps.events.assembly import REMEMBERED_FOR
from rollbeam.pipelines.executors.beam import METRICS_NAMESPACE
from rollbeam.transforms.streaming.bundling import ASIDE, LargeBag, split, timer_time

# A window's shares are turned into sums when they hold this many steps, each share counting for some.
_MOST_HELD_STEPS, _STEPS_PER_SHARE = 1 << 18, 256
_logger = logging.getLogger(__name__)


def _windows_at(time: Timestamp, windowing: WindowFn) -> list[Any]:
    return list(windowing.assign(WindowFn.AssignContext(time)))


class _OnceFn(beam.DoFn):
    """Keeps one of the copies that overlapping windows make of an element."""

    def __init__(self, windowing: WindowFn) -> None:
        super().__init__()
        self._windowing = windowing

    def process(
        self, batch: Episodes, time: Any = beam.DoFn.TimestampParam, window: Any = beam.DoFn.WindowParam
    ) -> Iterator[Episodes]:
        if window == _windows_at(time, self._windowing)[0]:
            yield batch


class _EvaluatingFn(beam.DoFn):
    def __init__(self, options: EvaluationOptions) -> None:
        super().__init__()
        self._evaluator = Evaluator(options)


class _ScoreFn(_EvaluatingFn):
    def process(self, batch: Episodes) -> Iterator[Any]:
        for scored in windows.score(self._evaluator, batch):
            yield scored if isinstance(scored, WindowSums) else TaggedOutput(ASIDE, scored)


class _JoinFn(_EvaluatingFn):
    """Holds an episode's scored pieces, and gives it out at the time of the latest once it is whole."""

    _JOINING = ReadModifyWriteStateSpec("joining", beam.coders.PickleCoder())
    _TALLIES = BagStateSpec("tallies", beam.coders.BytesCoder())
    _FORGET = TimerSpec("forget", TimeDomain.WATERMARK)

    def process(
        self,
        element: tuple[str, Any],
        time: Any = beam.DoFn.TimestampParam,
        state: Any = beam.DoFn.StateParam(_JOINING),
        tallies: Any = beam.DoFn.StateParam(_TALLIES),
        timer: Any = beam.DoFn.TimerParam(_FORGET),
    ) -> Iterator[Any]:
        (eps_id, pieces), joining, tallies = element, state.read() or Joining(), LargeBag(tallies)
        yield joining.add(eps_id, pieces, time.micros)
        if joining.whole:
            share = windows.joined(self._evaluator, eps_id, [*tallies.read(), pieces.tally])
            yield TimestampedValue(share, Timestamp(micros=joining.latest))
            timer.clear()
            self.forget(state, tallies)
            return
        if joining.problem:
            tallies.clear()
        else:
            tallies.add(pieces.tally)
        state.write(joining)
        timer.set(timer_time(joining.latest + REMEMBERED_FOR))

    @on_timer(_FORGET)  # type: ignore[untyped-decorator]
    def forget(
        self, state: Any = beam.DoFn.StateParam(_JOINING), tallies: Any = beam.DoFn.StateParam(_TALLIES)
    ) -> None:
        state.clear()
        tallies.clear()


def _by_window(
    share: WindowSums, windowing: WindowFn, time: Any = beam.DoFn.TimestampParam
) -> Iterator[tuple[tuple[int, int], Any]]:
    for window in _windows_at(time, windowing):
        yield (window.start.micros, window.end.micros), share


class _WindowFn(_EvaluatingFn):
    """Keyed by window. A closed one keeps a mark, so that nothing late can give it a second result."""

    _SHARES = BagStateSpec("shares", beam.coders.BytesCoder())
    _HELD_STEPS = ReadModifyWriteStateSpec("held_steps", beam.coders.VarIntCoder())
    _CLOSED = ReadModifyWriteStateSpec("closed", beam.coders.BooleanCoder())
    _CLOSE = TimerSpec("close", TimeDomain.WATERMARK)

    def __init__(self, options: EvaluationOptions, lateness: int) -> None:
        super().__init__(options)
        self._lateness = lateness

    def process(
        self,
        element: tuple[tuple[int, int], Any],
        shares: Any = beam.DoFn.StateParam(_SHARES),
        held_steps: Any = beam.DoFn.StateParam(_HELD_STEPS),
        closed: Any = beam.DoFn.StateParam(_CLOSED),
        timer: Any = beam.DoFn.TimerParam(_CLOSE),
    ) -> None:
        ((_, end), share), shares = element, LargeBag(shares)
        if closed.read():
            if late := share.tally.episodes:
                Metrics.counter(METRICS_NAMESPACE, "episodes_too_late").inc(late)
                _logger.warning(
                    "Evaluate: %d episodes came after the result of the window that ends at %s, and are in "
                    "no result. Give WindowInto a longer allowed_lateness.",
                    *(late, end / 1e6),
                )
            return
        shares.add(share)
        steps = (held_steps.read() or 0) + share.tally.buffered_steps + _STEPS_PER_SHARE
        if steps >= _MOST_HELD_STEPS:
            total, steps = windows.merged(self._evaluator, shares.read(), flush=True), 0
            shares.clear()
            shares.add(total)
        held_steps.write(steps)
        timer.set(timer_time(end + self._lateness))

    @on_timer(_CLOSE)  # type: ignore[untyped-decorator]
    def close(
        self,
        key: Any = beam.DoFn.KeyParam,
        shares: Any = beam.DoFn.StateParam(_SHARES),
        held_steps: Any = beam.DoFn.StateParam(_HELD_STEPS),
        closed: Any = beam.DoFn.StateParam(_CLOSED),
    ) -> Iterator[dict[str, Any]]:
        if not closed.read():
            yield windows.window_result(self._evaluator, LargeBag(shares).read(), key[0] / 1e6, key[1] / 1e6)
            shares.clear()
            held_steps.clear()
            closed.write(True)


class EvaluateWindows(beam.PTransform):
    """Evaluates each window, when the input of `Evaluate` is windowed or unbounded."""

    def __init__(self, options: EvaluationOptions) -> None:
        super().__init__()
        self._options = options.for_windows()

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        options, windowing = self._options, episodes.windowing.windowfn
        self._check(episodes.windowing)
        once = episodes | "Once" >> beam.ParDo(_OnceFn(windowing)) | beam.WindowInto(GlobalWindows())
        whole, pieces = split(once, "Score", _ScoreFn(options), Any, KV[str, Any])
        joined = pieces | "Join" >> beam.ParDo(_JoinFn(options)).with_output_types(Any)
        lateness = episodes.windowing.allowed_lateness.micros
        return (
            (whole, joined)
            | beam.Flatten()
            | "ByWindow" >> beam.FlatMap(_by_window, windowing).with_output_types(tuple[tuple[int, int], Any])
            | "Close" >> beam.ParDo(_WindowFn(options, lateness)).with_output_types(dict[str, Any])
        )

    def _check(self, windowing: Any) -> None:
        remedy = "Put beam.WindowInto(FixedWindows(seconds)) or SlidingWindows before it"
        if isinstance(windowing.windowfn, GlobalWindows):
            raise UsageError(
                "an unbounded input in the global window never ends", f"{remedy}.", place="Evaluate"
            )
        if not isinstance(windowing.windowfn, FixedWindows | SlidingWindows):
            raise UsageError(
                f"it cannot use {type(windowing.windowfn).__name__}", f"{remedy}.", place="Evaluate"
            )
        if windowing.triggerfn != beam.trigger.DefaultTrigger():
            raise UsageError(
                "it gives one result for each window", f"{remedy}, with no trigger.", place="Evaluate"
            )
        if self._options.fits or self._options.markov:
            raise UsageError(
                "models are not fitted per window, and weights are not balanced",
                "Use is, pdis, wis and wpdis with logged action_logp, name a model's q_column and v_column, "
                "or evaluate the dataset in a batch job.",
                place="Evaluate",
            )
