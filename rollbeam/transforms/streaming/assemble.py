"""Turning a stream of step events into episodes, with state and timers."""

# Beam finds state and timers in the defaults of arguments.
# ruff: noqa: B008

import uuid
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindows, TimestampedValue
from apache_beam.typehints import KV
from apache_beam.utils.timestamp import Timestamp

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.schema import Spec
from rollbeam.errors import UsageError
from rollbeam.io.dataset.options import checked_seconds
from rollbeam.io.steps.events import dead_letters
from rollbeam.io.steps.events.assembly import Arrival, Assembly, AssemblyState
from rollbeam.io.steps.events.columns import StepEvent
from rollbeam.io.steps.events.dead_letters import DeadLetter
from rollbeam.io.steps.events.reader import ENOUGH_EVENTS, EventReader
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.executors.beam import METRICS_NAMESPACE
from rollbeam.transforms.streaming.bundling import ASIDE, END_OF_TIME, BundleFn, ShuffleFn, split, timer_time

# Few enough that a busy stream's bundles hold many episodes, and enough to keep as many cores busy.
_BATCHING_KEYS = 32
_at = GlobalWindows.windowed_value


class _ReadingFn(BundleFn):
    def __init__(self, reader: EventReader) -> None:
        super().__init__()
        self._reader = replace(reader)


class _CheckFn(_ReadingFn):
    """Sets aside what it refuses, and the sound events that come before the columns are settled."""

    def size_of(self, element: Any) -> int:
        if not isinstance(element, bytes | str):
            raise UsageError(
                f"an event is a {type(element).__name__}",
                "Give the messages' bytes; rollbeam.encode_step makes them from a step's values.",
                place="AssembleEpisodes",
            )
        return len(element)

    def handle(self, elements: list[tuple[Any, Timestamp]]) -> Iterator[Any]:
        events = [one.encode(errors="surrogatepass") if isinstance(one, str) else one for one, _ in elements]
        steps = self._reader.read(events, lead=ENOUGH_EVENTS)
        for event, step, (_, time) in zip(events, steps, elements, strict=True):
            if isinstance(step, StepEvent) and self._reader.columns:
                yield _at((step.eps_id, Arrival(step.t, bool(step.ending), step.digest, event)), time)
            else:
                yield TaggedOutput(
                    ASIDE, _at(DeadLetter(event, step) if isinstance(step, str) else event, time)
                )


class _SettleFn(beam.DoFn):
    """Holds a new stream's first events until so many agree that one odd event cannot settle the columns."""

    _HELD = BagStateSpec("first", beam.coders.PickleCoder())
    _DUE = TimerSpec("due", TimeDomain.WATERMARK)
    _DRAINED = TimerSpec("drained", TimeDomain.WATERMARK)

    def __init__(self, reader: EventReader) -> None:
        super().__init__()
        self._reader = replace(reader)

    def process(
        self,
        element: tuple[int, bytes],
        time: Any = beam.DoFn.TimestampParam,
        held: Any = beam.DoFn.StateParam(_HELD),
        due: Any = beam.DoFn.TimerParam(_DUE),
        drained: Any = beam.DoFn.TimerParam(_DRAINED),
    ) -> Iterator[Any]:
        held.add((element[1], time.micros))
        drained.set(END_OF_TIME)
        due.set(timer_time(min(micros for _, micros in held.read())))
        yield from self._released(held, ENOUGH_EVENTS if len(list(held.read())) < ENOUGH_EVENTS else 2)

    @on_timer(_DUE)  # type: ignore[untyped-decorator]
    def look(self, held: Any = beam.DoFn.StateParam(_HELD)) -> Iterator[Any]:
        yield from self._released(held, 2)

    @on_timer(_DRAINED)  # type: ignore[untyped-decorator]
    def drain(self, held: Any = beam.DoFn.StateParam(_HELD)) -> Iterator[Any]:
        yield from self._released(held, 0)

    def _released(self, held: Any, lead: int) -> Iterator[Any]:
        events = list(held.read())
        # Two forms may stay level for ever.
        if events and self._reader.settle(
            [event for event, _ in events], lead=lead * (len(events) < 4 * ENOUGH_EVENTS)
        ):
            held.clear()
            yield from (TimestampedValue(event, Timestamp(micros=micros)) for event, micros in events)


class _AssembleFn(beam.DoFn):
    _PROGRESS = ReadModifyWriteStateSpec("progress", beam.coders.PickleCoder())
    _HELD = BagStateSpec("held", beam.coders.PickleCoder())
    _DIGESTS = BagStateSpec("digests", beam.coders.BytesCoder())
    _DUE = TimerSpec("due", TimeDomain.WATERMARK)

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = round(timeout * 1e6)

    def process(
        self,
        element: tuple[str, Any],
        time: Any = beam.DoFn.TimestampParam,
        progress: Any = beam.DoFn.StateParam(_PROGRESS),
        held: Any = beam.DoFn.StateParam(_HELD),
        digests: Any = beam.DoFn.StateParam(_DIGESTS),
        timer: Any = beam.DoFn.TimerParam(_DUE),
    ) -> Iterator[Any]:
        eps_id, arrival = element
        assembly = Assembly(eps_id, progress.read() or AssemblyState(), held, digests, self._timeout)
        repeated = arrival.t in assembly.progress.accepted
        outputs = list(assembly.add(arrival, time.micros))
        if repeated and not outputs:
            Metrics.counter(METRICS_NAMESPACE, "repeated_events").inc()
        elif not repeated and arrival.t in assembly.progress.accepted:
            progress.write(assembly.progress)
            timer.set(timer_time(assembly.due))
        for output in outputs:
            if isinstance(output, DeadLetter):
                yield TaggedOutput(ASIDE, output)
            else:
                yield TimestampedValue(_keyed(eps_id, output), Timestamp(micros=assembly.progress.latest))

    @on_timer(_DUE)  # type: ignore[untyped-decorator]
    def expire(
        self,
        eps_id: Any = beam.DoFn.KeyParam,
        time: Any = beam.DoFn.TimestampParam,
        progress: Any = beam.DoFn.StateParam(_PROGRESS),
        held: Any = beam.DoFn.StateParam(_HELD),
        digests: Any = beam.DoFn.StateParam(_DIGESTS),
        timer: Any = beam.DoFn.TimerParam(_DUE),
    ) -> Iterator[Any]:
        if (state := progress.read()) is None:
            return
        assembly = Assembly(eps_id, state, held, digests, self._timeout)
        # A runner may still fire a timer that has been moved.
        events = assembly.expire() if time >= timer_time(assembly.due) else []
        if events is None:
            progress.clear()
            return
        progress.write(state)
        timer.set(timer_time(assembly.due))
        if events:
            Metrics.counter(METRICS_NAMESPACE, "episodes_timed_out").inc()
            yield _keyed(eps_id, events)


def _keyed(eps_id: str, events: list[bytes]) -> tuple[int, list[bytes]]:
    return zlib.crc32(eps_id.encode()) % _BATCHING_KEYS, events


class _BatchFn(_ReadingFn):
    """A batch has one timestamp, so it takes only pieces of the same second, which share their windows."""

    def size_of(self, element: list[bytes]) -> int:
        return sum(map(len, element))

    def handle(self, elements: list[tuple[Any, Timestamp]]) -> Iterator[Any]:
        by_second: dict[int, list[tuple[Any, Timestamp]]] = {}
        for element in elements:
            by_second.setdefault(element[1].micros // 1_000_000, []).append(element)
        for pieces in by_second.values():
            events, time = [event for piece, _ in pieces for event in piece], max(time for _, time in pieces)
            steps = []
            for event, step in zip(events, self._reader.read(events), strict=True):
                if isinstance(step, StepEvent):
                    steps.append(step)
                else:  # The job was updated to other columns while the event was held.
                    yield TaggedOutput(ASIDE, _at(DeadLetter(event, step), time))
            if steps and self._reader.columns:
                for batch in self._reader.columns.batch(steps).split():
                    yield _at(batch, time)


class _SaveFn(BundleFn):
    def __init__(self, folder: Location) -> None:
        super().__init__()
        self._folder = folder

    def size_of(self, element: DeadLetter) -> int:
        return len(element.event) + len(element.reason)

    def handle(self, elements: list[tuple[Any, Timestamp]]) -> list[Any]:
        dead_letters.save(self._folder, [(letter, time.micros / 1e6) for letter, time in elements])
        Metrics.counter(METRICS_NAMESPACE, "dead_letters").inc(len(elements))
        return []


class AssembleEvents(beam.PTransform):
    """Assembles events into episodes for `AssembleEpisodes`.

    `tags` are the columns that the writer will set.
    """

    def __init__(
        self,
        dead_letters: Location,
        episode_timeout: float,
        declared: Spec | None,
        like: Location | None,
        tags: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        if like is not None and dead_letters.is_within(like):
            raise UsageError(
                "this would lie in the dataset", "Put dead letters beside it.", place=dead_letters
            )
        self._folder, self._timeout = dead_letters, checked_seconds(episode_timeout, "episode_timeout")
        self._reader = EventReader(dead_letters / f"_columns/{uuid.uuid4().hex}.json", declared, like, tags)

    def expand(self, events: beam.PCollection) -> beam.PCollection:
        events |= beam.WindowInto(GlobalWindows())
        checked, aside = split(events, "Check", _CheckFn(self._reader), KV[str, Any])
        first = (
            aside
            | "Unsettled"
            >> beam.FlatMap(lambda one: [(0, one)] * isinstance(one, bytes)).with_output_types(KV[int, bytes])
            | "Settle" >> beam.ParDo(_SettleFn(self._reader)).with_output_types(bytes)
        )
        released, misfits = split(first, "CheckFirst", _CheckFn(self._reader), KV[str, Any])
        arrivals = (checked, released) | "Arrivals" >> beam.Flatten()
        malformed = aside | "Malformed" >> beam.Filter(lambda one: isinstance(one, DeadLetter))
        pieces, conflicting = split(arrivals, "Assemble", _AssembleFn(self._timeout), KV[int, Any])
        pieces |= "GatherPieces" >> beam.ParDo(ShuffleFn())
        episodes, outdated = split(pieces, "Batch", _BatchFn(self._reader), Episodes)
        (
            (malformed, misfits, conflicting, outdated)
            | beam.Flatten()
            | "OneKey" >> beam.Map(lambda letter: (0, letter)).with_output_types(KV[int, Any])
            | "GatherDeadLetters" >> beam.ParDo(ShuffleFn())
            | "SaveDeadLetters" >> beam.ParDo(_SaveFn(self._folder))
        )
        return episodes
