"""Gymnasium wrappers that record a plain environment, or a vector environment in any autoreset mode."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rollbeam.acting.environments import autoreset_mode
from rollbeam.episodes.env_values import batch_endings, batch_rewards, final_step, one_ending, one_reward
from rollbeam.episodes.infos import encode_info, slot_info
from rollbeam.episodes.nests import Array, map_nest
from rollbeam.errors import DataError, UsageError
from rollbeam.io.storage.location import PathLike, StorageOptions
from rollbeam.recording.background import RecordingStats
from rollbeam.recording.live_writer import LiveWriter
from rollbeam.recording.recorder import Recorder, as_array, origin_of, thaw

# In place of a slot's `t`: it is in no episode that we saw begin, or its next step only resets it.
_ADRIFT, _RESETTING = -2, -1
_T_AFTER_END = {
    AutoresetMode.NEXT_STEP: _RESETTING,
    AutoresetMode.SAME_STEP: 0,
    AutoresetMode.DISABLED: _ADRIFT,
}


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
        images: str = "auto",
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
            images=images,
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


class RecordVectorEpisodes(VectorWrapper):
    """`RecordEpisodes` for a vector environment. No row crosses a reset, whatever the autoreset mode."""

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        path: PathLike,
        *,
        infos: bool = False,
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        max_file_seconds: float = 60,
        compress: Mapping[str, str] | None = None,
        layout: str = "full",
        images: str = "auto",
        tags: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
        spool: PathLike | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise UsageError(
                f"RecordVectorEpisodes was given a {type(envs).__name__}",
                "Give it a gymnasium.vector.VectorEnv, or wrap each plain environment in RecordEpisodes.",
            )
        super().__init__(envs)
        if (mode := autoreset_mode(envs)) is None:
            raise UsageError(
                f"{type(envs.unwrapped).__name__} does not say when it resets",
                "Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode.",
            )
        self._mode, self._slots, self._infos = mode, int(envs.num_envs), infos
        writer = LiveWriter(
            path,
            origin=origin_of(envs, "RecordVectorEpisodes"),
            max_rows_per_file=max_rows_per_file,
            max_file_size=max_file_size,
            max_file_seconds=max_file_seconds,
            compress=compress,
            layout=layout,
            images=images,
            tags=tags,
            storage_options=storage_options,
            spool=spool,
        )
        self._recorder = Recorder(
            writer, envs.single_observation_space, envs.single_action_space, self._slots
        )
        if infos:
            self._recorder.keep_infos()
        # These arrays are replaced, never written to, since the queue holds them.
        self._episode = np.full(self._slots, -1)
        self._t = self._adrift = np.full(self._slots, _ADRIFT)
        self._seen: Any = None

    @property
    def stats(self) -> RecordingStats:
        """This process's `buffered_rows`, `rows_written`, `files_written`, `retries` and `write_seconds`."""
        return self._recorder.writer.stats

    def add_outputs(self, /, **outputs: Any) -> None:
        """Add columns to the next step's rows. Each value has a row per environment."""
        self._recorder.add_outputs(outputs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # Now, because Gymnasium takes it out of `options`.
        if mask is None:
            self._recorder.outputs = None
        t, self._t = self._t, self._adrift
        result = self.env.reset(seed=seed, options=options)
        chosen = np.ones(self._slots, bool) if mask is None else np.asarray(mask, bool)
        fresh = self._recorder.freeze_obs(result[0])
        if self._seen is not None and not chosen.all():
            rows = self._writable(self._seen)
            map_nest(lambda old, new: old.__setitem__(chosen, new[chosen]), rows, self._writable(fresh))
            # Some ignore the mask and reset every slot, as CartPole's own vector environment does.
            obeys = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
            if not obeys and self._recorder.freeze_obs(rows) != fresh:
                chosen = np.ones(self._slots, bool)
        self._seen, self._episode = fresh, self._episode + chosen
        self._t = np.where(chosen, 0, t)
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        recorder = self._recorder
        if recorder.background.alert or recorder.queue.room <= 0:
            recorder.prepare()
        queue, others = recorder.queue, recorder.outputs
        recorder.outputs = None
        chosen = recorder.freeze_action(actions)
        # A forked or unpickled copy starts episodes of its own.
        t = self._t if queue.rows else np.minimum(self._t, 0)
        self._t = self._adrift  # Stays so after an exception, when some slots may have moved on.
        result = self.env.step(actions)
        obs, rewards, terminated, truncated, infos = result
        playing = t >= 0
        try:
            new_obs = seen = recorder.freeze_obs(obs)
            rewards = batch_rewards(as_array(rewards, "the reward"), playing)
            flags = as_array(terminated, "terminated"), as_array(truncated, "truncated")
            endings = batch_endings(*flags, self._slots)
            ended = endings != 0
            finals = {}
            if self._mode is AutoresetMode.SAME_STEP and ended.any():
                finals = {
                    slot: final_step(infos, slot, self._slots)
                    for slot in np.flatnonzero(ended & playing).tolist()
                }
                new_obs = self._with_finals(seen, finals)
        except DataError as error:
            slot = getattr(error, "slot", None) or 0
            place = f"episode {queue.episode_id(slot, self._episode[slot])}, step {max(0, t[slot])}"
            raise DataError(error, place=place) from None
        if self._infos:
            others = {"infos": self._encoded(infos, finals, playing), **(others or {})}
        if count := int(np.count_nonzero(playing)):
            if others:
                recorder.charge(others)
            queue.rows += count
            queue.steps.extend((self._episode, t, endings, rewards, self._seen, chosen, new_obs, others))
            queue.room -= recorder.step_bytes
        self._advance(t, ended, seen, everyone=count == self._slots)
        return result

    def flush(self) -> None:
        """Wait until every step so far is committed."""
        self._recorder.writer.flush()

    def close(self, **kwargs: Any) -> None:
        try:
            self._recorder.writer.close()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> "RecordVectorEpisodes":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Nothing: Gymnasium's would close, and so wait for the store inside the garbage collector."""

    def _advance(self, t: Array, ended: Array, seen: Any, *, everyone: bool) -> None:
        following = t + 1
        adrift = not everyone and bool((t == _ADRIFT).any())
        if adrift:
            following[t == _ADRIFT] = _ADRIFT
        if ended.any():
            following[ended] = _T_AFTER_END[self._mode]
            if self._mode is not AutoresetMode.DISABLED:
                self._episode = self._episode + ended
        self._seen = seen
        self._t = following
        if adrift:
            self._recorder.warn_of_gap()

    def _writable(self, frozen: Any) -> Any:
        return map_nest(np.copy, thaw(self._recorder.observation, [frozen], self._slots))

    def _with_finals(self, frozen: Any, finals: Mapping[int, Mapping[str, Any]]) -> Any:
        if not finals:
            return frozen
        space, rows = self._recorder.observation, self._writable(frozen)
        lasts = thaw(space, [self._recorder.freeze_final(each["final_obs"]) for each in finals.values()], 1)
        map_nest(lambda leaf, last: leaf.__setitem__(list(finals), last), rows, lasts)
        return self._recorder.freeze_obs(rows)

    def _encoded(
        self, infos: Any, finals: Mapping[int, Mapping[str, Any]], playing: Array
    ) -> tuple[str, ...]:
        texts = ["{}"] * self._slots
        for slot in np.flatnonzero(playing).tolist() if infos else ():
            # After a reset in the same step, the slot's other keys describe the next episode.
            final = finals.get(slot)
            info = slot_info(infos, slot, self._slots) if final is None else final.get("final_info", {})
            texts[slot] = encode_info(info)
        return tuple(texts)
