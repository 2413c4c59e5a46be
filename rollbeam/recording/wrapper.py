"""Recording a plain Gymnasium environment."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym

from rollbeam.episodes.env_values import one_ending, one_reward
from rollbeam.episodes.infos import encode_info
from rollbeam.errors import DataError, UsageError
from rollbeam.io.storage import PathLike, StorageOptions
from rollbeam.recording.background import RecordingStats
from rollbeam.recording.live_writer import LiveWriter
from rollbeam.recording.recorder import Recorder, origin_of


class RecordEpisodes(gym.Wrapper[Any, Any, Any, Any]):
    """Appends each step of `env` to the dataset at `path`, and returns what `env` returns.

    Rows are written in the background. `close`, a `with` block, Ctrl-C and normal exit write the tail; a
    hard kill loses at most `max_file_seconds` of steps. A failed store raises from the next `step`, and its
    rows wait in `spool` for the next recorder. docs/live-recording.md describes the options.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        path: PathLike,
        *,
        infos: bool = False,
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        max_file_seconds: float = 60,
        compress: Mapping[str, str] | None = None,
        layout: str = "full",
        tags: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
        spool: PathLike | None = None,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise UsageError(
                f"RecordEpisodes was given a {type(env).__name__}",
                "Give it a gymnasium.Env, or use RecordVectorEpisodes for a gymnasium.vector.VectorEnv.",
            )
        super().__init__(env)
        writer = LiveWriter(
            path,
            origin=origin_of(env, "RecordEpisodes"),
            max_rows_per_file=max_rows_per_file,
            max_file_size=max_file_size,
            max_file_seconds=max_file_seconds,
            compress=compress,
            layout=layout,
            tags=tags,
            storage_options=storage_options,
            spool=spool,
        )
        self._recorder = Recorder(writer, env.observation_space, env.action_space, None)
        self._infos = infos
        if infos:
            self._recorder.keep_infos()
        self._autoreset = _autoreset_inside(env)
        self._seen: Any = None  # The frozen observation that the next step starts from, if it is known.
        self._episode, self._t = -1, 0

    @property
    def stats(self) -> RecordingStats:
        """This process's `buffered_rows`, `rows_written`, `files_written`, `retries` and `write_seconds`."""
        return self._recorder.writer.stats

    def add_outputs(self, /, **outputs: Any) -> None:
        """Add columns, such as `action_logp`, to the next step's row. They are null at steps without them."""
        self._recorder.add_outputs(outputs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._seen = self._recorder.outputs = None
        result = self.env.reset(seed=seed, options=options)
        self._begin(result[0])
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        recorder = self._recorder
        if recorder.background.alert or recorder.queue.room <= 0:
            recorder.prepare()
        queue, seen, others = recorder.queue, self._seen, recorder.outputs
        recorder.outputs = None
        if seen is None or (self._autoreset is not None and self._autoreset.autoreset):
            return self._step_between_episodes(action)
        t = self._t if queue.rows else 0  # A forked or unpickled copy starts an episode of its own.
        try:
            chosen = recorder.freeze_action(action)
        except DataError as error:
            raise self._placed(error, t) from None
        self._seen = None  # Stays so if Ctrl-C leaves it unknown whether the environment has moved on.
        try:
            result = self.env.step(action)
        except Exception:
            self._seen = seen
            raise
        obs, reward, terminated, truncated, info = result
        try:
            new_obs = recorder.freeze_obs(obs)
            if type(reward) is not float or reward != reward:
                reward = one_reward(reward, 0)
            ending = 0
            if terminated is not False or truncated is not False:
                ending = one_ending(terminated, truncated, 0)
        except DataError as error:
            raise self._placed(error, t) from None
        if self._infos:
            others = {"infos": (encode_info(info),), **(others or {})}
        if others:
            recorder.charge(others)
        queue.rows += 1
        queue.steps.extend((self._episode, t, ending, reward, seen, chosen, new_obs, others))
        queue.room -= recorder.step_bytes
        self._t = t + 1
        if not ending:
            self._seen = new_obs
        return result

    def flush(self) -> None:
        """Wait until every step so far is committed."""
        self._recorder.writer.flush()

    def close(self) -> None:
        try:
            self._recorder.writer.close()
        finally:
            self.env.close()

    def _begin(self, obs: Any) -> None:
        self._episode, self._t = self._episode + 1, 0
        try:
            self._seen = self._recorder.freeze_obs(obs)
        except DataError as error:
            raise self._placed(error, 0) from None

    def _step_between_episodes(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        resets = self._autoreset is not None and self._autoreset.autoreset
        self._seen = None
        result = self.env.step(action)
        if not resets:
            self._recorder.warn_of_gap()
        else:
            self._begin(result[0])
        return result

    def _placed(self, error: DataError, t: int) -> DataError:
        return DataError(
            error, place=f"episode {self._recorder.queue.episode_id(0, self._episode)}, step {t}"
        )


def _autoreset_inside(env: gym.Env[Any, Any]) -> Any:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return env
        env = env.env
    return None
