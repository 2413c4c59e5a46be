"""The fused stage of `record` and `convert`: work items in, a receipt out, and no row shuffled."""

from collections.abc import Iterator
from typing import Any, Protocol

import apache_beam as beam

from rollbeam.episodes.batch import Episodes
from rollbeam.io.storage import Location
from rollbeam.io.write_options import WriteOptions
from rollbeam.io.writer import Receipt
from rollbeam.transforms.write import StagingFn


class Producer(Protocol):
    def produce(self, item: Any, receipt: Receipt) -> Iterator[Episodes]:
        """The item's rows. It notes on `receipt` the work that they cover."""


class _StageWorkFn(StagingFn):
    overlaps = True

    def __init__(self, producer: Producer, root: Location, options: WriteOptions, find_breaks: bool) -> None:
        super().__init__(root, options, find_breaks=find_breaks)
        self._producer = producer

    def process(self, item: Any) -> None:
        for batch in self._producer.produce(item, self.writer().receipt):
            self.write(batch)


def stage_work(
    producer: Producer, root: Location, options: WriteOptions, *, find_breaks: bool = False
) -> Any:
    return "Stage" >> beam.ParDo(_StageWorkFn(producer, root, options, find_breaks)).with_output_types(Any)
