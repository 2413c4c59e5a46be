"""The recorder inside one RLlib environment runner."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollbeam.errors import RollbeamError, UsageError, describe
from rollbeam.recording.live_writer import LiveWriter
from rollbeam.recording.rllib_steps import EpisodeChunk, Tap, join

_LOG = logging.getLogger("rollbeam")


@dataclass(frozen=True)
class RunnerSettings:
    path: str = field(repr=False)
    evaluation: bool
    infos: bool
    writer_options: Mapping[str, Any] = field(repr=False)


def check_config(config: Any) -> None:
    if not config.enable_env_runner_and_connector_v2:
        raise UsageError(
            "rllib_recorder needs RLlib's new API stack",
            "Remove the config's api_stack(...) settings, or wrap the environment in "
            "rollbeam.RecordEpisodes instead.",
        )
    if config.is_multi_agent:
        raise UsageError(
            "rllib_recorder records single-agent runs, and this config is multi-agent", "Remove the recorder."
        )


class RunnerRecorder:
    """Writes what one runner plays. It outlives the runner's environments, which RLlib remakes on errors.

    A remote runner keeps its first failure in `failure` for the driver to raise. Raised here, RLlib would
    log it, restart the runner and go on training.
    """

    def __init__(self, settings: RunnerSettings, runner: Any) -> None:
        self.failure: RollbeamError | None = None
        self.evaluating = bool(runner.config.in_evaluation)
        self._settings = settings
        self._runner = runner
        self._tap: Tap | None = None
        self._writer: LiveWriter | None = None
        self._chunks: dict[str, EpisodeChunk] = {}
        self._left_out: dict[int, str] = {}  # By slot, the last episode with a step that was not wanted.

    def attach(self) -> None:
        """Tap the runner's new environment, and reach the dataset before anything is played."""
        with self._guarded():
            check_config(self._runner.config)
            self._tap = self._runner.env = Tap(self._runner.env, self._settings.infos, self.close)
            if self.evaluating == self._settings.evaluation:
                self._opened()

    def episode_started(self, episode: Any, slot: int) -> None:
        if self._tap is not None:
            self._chunks[episode.id_] = EpisodeChunk(episode, slot, len(self._tap.steps))

    def episode_stepped(self, episode: Any, slot: int) -> None:
        # An episode that the last sample cut goes on as a new object, and this is the first sight of it.
        if episode.id_ not in self._chunks and self._tap is not None:
            self._chunks[episode.id_] = EpisodeChunk(episode, slot, len(self._tap.steps) - 1)

    def write(self) -> None:
        """Hand the steps played since the last call to the writer."""
        if self._tap is None:
            return
        steps, played = self._tap.take(), [chunk for chunk in self._chunks.values() if len(chunk.episode)]
        self._chunks = {}
        if self.evaluating != self._settings.evaluation:
            # Training and evaluation can share an episode. Taking it up again would leave a gap in it.
            self._left_out.update((chunk.slot, chunk.episode.id_) for chunk in played)
            return
        wanted = [chunk for chunk in played if self._left_out.get(chunk.slot) != chunk.episode.id_]
        config = self._runner.config
        with self._guarded():
            for episodes in join(self._tap, steps, wanted, config.normalize_actions or config.clip_actions):
                for batch in episodes.split():
                    self._opened().write(batch)

    def close(self) -> None:
        """Commit everything played. Playing on afterwards opens another writer."""
        try:
            self.write()
        finally:
            writer, self._writer = self._writer, None
            if writer is not None:
                with self._guarded():
                    writer.close()

    def _opened(self) -> LiveWriter:
        if self._writer is None:
            env = self._runner.config.env
            name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
            origin = {"command": "rllib_recorder", "env": name}
            self._writer = LiveWriter(self._settings.path, origin=origin, **self._settings.writer_options)
        return self._writer

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            index = self._runner.worker_index
            if self.failure is None:
                # A fresh error of a plain kind, since it must survive pickling on its way to the driver.
                kinds = (kind for kind in type(error).__mro__ if kind.__module__ == RollbeamError.__module__)
                cause = str(error) if isinstance(error, RollbeamError) else describe(error)
                self.failure = next(kinds, RollbeamError)(f"RLlib env runner {index or 0}: {cause}")
                if index:
                    _LOG.error("Recording failed in %s", self.failure)
            if not index:
                raise
