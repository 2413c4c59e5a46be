"""The streaming job: step events from Pub/Sub into a dataset, and policies evaluated per window."""

import json
import uuid
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import UsageError
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.io.dataset.metadata import compact_time
from rollbeam.io.dataset.options import WriteOptions, checked_seconds
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.requirements import SpacesOf


@dataclass(frozen=True)
class StreamJob:
    """The options and graph of the streaming job.

    With `policies`, one JSON file for each window goes to the folder `results`. Times are in seconds.
    """

    subscription: str
    destination: Location
    writing: WriteOptions
    dead_letters: Location
    spaces: str | None = None
    episode_timeout: float = 600.0
    max_file_seconds: float = 300.0
    policies: tuple[str, ...] = ()
    gamma: float = 1.0
    window_seconds: float = 3600.0
    results: Location | None = None

    def graph(self, pipeline: Any, events: Any = None) -> Any:
        """Add the job to `pipeline`, and return the summaries of its commits. No storage is touched yet.

        `events`, a PCollection of bytes, stands in for the subscription.
        """
        import apache_beam as beam
        from apache_beam.options.pipeline_options import StandardOptions

        from rollbeam.transforms.streaming.assemble import AssembleEvents
        from rollbeam.transforms.streaming.evaluate import EvaluateWindows
        from rollbeam.transforms.streaming.write import WriteStream
        from rollbeam.transforms.write import ToTransitions

        evaluation = self._evaluation()
        declared = None if self.spaces is None else SpacesOf(self.spaces)
        assemble = AssembleEvents(
            self.dead_letters, self.episode_timeout, declared, self.destination, tuple(self.writing.tags)
        )
        write = WriteStream(self.destination, self.writing, self.max_file_seconds, shards=1)
        if events is None:
            pipeline.options.view_as(StandardOptions).streaming = True
            events = pipeline | beam.io.ReadFromPubSub(subscription=self.subscription)
        episodes = events | assemble
        if evaluation is not None:
            (
                episodes
                | beam.WindowInto(beam.window.FixedWindows(self.window_seconds))
                | EvaluateWindows(evaluation)
                | "SaveResults" >> beam.Map(_save, self.results, uuid.uuid4().hex[:8])
            )
        return episodes | ToTransitions() | write

    def _evaluation(self) -> EvaluationOptions | None:
        if bool(self.policies) != (self.results is not None):
            raise UsageError("policies and a folder for their results go together", "Give both or neither.")
        if self.results is None:
            return None
        if self.results.is_within(self.destination):
            raise UsageError(
                "the results would lie in the dataset", "Put them beside it.", place=self.results
            )
        if checked_seconds(self.window_seconds, "the window") % 1:
            raise UsageError(f"the window is {self.window_seconds:g} seconds", "Give whole seconds.")
        options = self.destination.options or self.results.options
        return EvaluationOptions.create(list(self.policies), gamma=self.gamma, storage_options=options)


def _save(result: dict[str, Any], folder: Location, job: str) -> None:
    """A retry replaces its own file. A job that takes over in mid-window must not replace the other's."""
    file = folder / f"{compact_time(result['window']['start'])}-{job}.json"
    file.write_bytes(json.dumps(result, allow_nan=False, indent=1).encode() + b"\n")
