"""Bringing a stream's elements together without `GroupByKey`, which drops what it takes for late."""

# Beam finds state and timers in the defaults of arguments.
# ruff: noqa: B008

import abc
import collections
import pickle
import struct
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp

from rollbeam.episodes.batch import BATCH_BYTES

ASIDE = "aside"
STATE_VALUE_BYTES = 8 << 20
_CHUNK = struct.Struct("16sQQ")  # The value's name, where the chunk begins in it, and its size.
# Fires when a bounded input is done, or a job is drained.
END_OF_TIME = GlobalWindow().max_timestamp()


def timer_time(micros: int) -> Timestamp:
    """A time rounded up to the milliseconds that runners keep."""
    return min(Timestamp(micros=-(-micros // 1000) * 1000), END_OF_TIME)


def split(
    inputs: beam.PCollection, label: str, fn: beam.DoFn, gives: Any, aside: Any = Any
) -> tuple[Any, Any]:
    """The main output of `fn` and the one tagged `ASIDE`, each with its type."""
    outputs = inputs | label >> beam.ParDo(fn).with_output_types(Any).with_outputs(ASIDE, main="main")
    outputs[ASIDE].element_type, outputs.main.element_type = aside, gives
    return outputs.main, outputs[ASIDE]


class LargeBag:
    """Keeps objects of any size in a bag of bytes. Dataflow takes no single value of over 80 MB."""

    def __init__(self, bag: Any) -> None:
        self._bag = bag

    def add(self, value: Any) -> None:
        data, name = memoryview(pickle.dumps(value)), uuid.uuid4().bytes
        for start in range(0, len(data), STATE_VALUE_BYTES):
            self._bag.add(_CHUNK.pack(name, start, len(data)) + data[start : start + STATE_VALUE_BYTES])

    def read(self) -> Iterator[Any]:
        chunks = collections.defaultdict[bytes, dict[int, bytes]](dict)  # A bag has no order.
        for chunk in self._bag.read():
            name, start, size = _CHUNK.unpack_from(chunk)
            chunks[name][start] = chunk[_CHUNK.size :]
            if sum(map(len, chunks[name].values())) == size:
                yield pickle.loads(b"".join(part for _, part in sorted(chunks.pop(name).items())))

    def clear(self) -> None:
        self._bag.clear()


class ShuffleFn(beam.DoFn):
    """Passes on the values of keyed elements. Having state makes the runner shuffle them by key first.

    Dataflow checkpoints at that shuffle, so what follows sees the same values when it is retried.
    """

    _STATE = ReadModifyWriteStateSpec("unused", beam.coders.BooleanCoder())

    def process(self, element: tuple[int, Any], _: Any = beam.DoFn.StateParam(_STATE)) -> Iterator[Any]:
        yield element[1]


class BundleFn(beam.DoFn, abc.ABC):
    """Handles a bundle's elements together, a few MB at a time. The input must be in the global window."""

    @abc.abstractmethod
    def size_of(self, element: Any) -> int: ...

    @abc.abstractmethod
    def handle(self, elements: list[tuple[Any, Timestamp]]) -> Iterable[Any]:
        """Gives windowed values."""

    def start_bundle(self) -> None:
        self._elements: list[tuple[Any, Timestamp]] = []
        self._bytes = 0

    def process(self, element: Any, timestamp: Any = beam.DoFn.TimestampParam) -> Iterator[Any]:
        self._elements.append((element, timestamp))
        self._bytes += self.size_of(element)
        if self._bytes >= BATCH_BYTES // 2:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        elements, self._elements, self._bytes = self._elements, [], 0
        if elements:
            yield from self.handle(elements)
