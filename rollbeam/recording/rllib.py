"""The callback that records an RLlib training run. Ray is imported only when one is made.

RLlib's episodes are not enough alone: connectors overwrite their observations, they hold the sample rather
than the action, and unfinished ones can be thrown away. So steps come from a tap on the vector environment,
and only ids, `t`, samples and model outputs from the episodes.
"""

import atexit
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.batch import Episodes, build_episodes, offsets_of, spans
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.infos import encode_info, slot_info
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.episodes.spaces import leaf_spaces
from rollbeam.errors import DataError, RollbeamError, UsageError, describe
from rollbeam.io.dataset.options import WriteOptions, checked_seconds
from rollbeam.recording.live_writer import LiveWriter

_TAKEN_NAMES = (*RESERVED_COLUMNS, "raw_actions", "infos")
_LOG = logging.getLogger("rollbeam")
# A stuck runner must not stall training. Its failure, if it has one, is still there at the next check.
_CHECK_SECONDS = 60


class TappedStep(NamedTuple):
    """One call of the vector environment. Every field has an entry per slot."""

    obs: Nest
    actions: Nest
    rewards: Array
    new_obs: Nest
    endings: Array
    infos: list[str] | None


class EpisodeChunk(NamedTuple):
    """The part of an episode that one `sample()` played, from the tap's step number `first`."""

    episode: Any  # RLlib's SingleAgentEpisode
    slot: int
    first: int


class Tap(VectorWrapper):
    """Keeps a copy of each step until `take` is called, and calls `on_close` before the first close."""

    def __init__(self, env: VectorEnv[Any, Any, Any], infos: bool, on_close: Callable[[], None]) -> None:
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if mode != AutoresetMode.NEXT_STEP:
            raise UsageError(
                f"the vector environment's autoreset mode is {mode.name}, but RLlib reads it as NEXT_STEP, "
                "so its episodes are wrong",
                "Create the environment in that mode.",
            )
        self.spaces = {
            "obs": from_gymnasium(env.single_observation_space, "the observation space"),
            "actions": from_gymnasium(env.single_action_space, "the action space"),
        }
        super().__init__(env)
        self.steps: list[TappedStep] = []
        self._keeps_infos = infos
        self._on_close = [on_close]
        self._obs: Nest = None

    def reset(self, **options: Any) -> tuple[Any, Any]:
        obs, infos = self.env.reset(**options)
        self._obs = map_nest(np.array, obs)
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        received = map_nest(np.array, actions)
        result = obs, rewards, terminated, truncated, infos = self.env.step(actions)
        before, self._obs = self._obs, map_nest(np.array, obs)
        endings = np.asarray(terminated, bool) + 2 * np.asarray(truncated, bool)
        slots, texts = self.num_envs, None
        if self._keeps_infos:
            texts = [encode_info(slot_info(infos, slot, slots)) for slot in range(slots)]
        self.steps.append(
            TappedStep(before, received, np.array(rewards, np.float64), self._obs, endings, texts)
        )
        return result

    def take(self) -> list[TappedStep]:
        steps, self.steps = self.steps, []
        return steps

    def close(self, **options: Any) -> None:
        try:
            if self._on_close:
                self._on_close.pop()()
        finally:
            self.env.close(**options)


def join(
    tap: Tap, steps: Sequence[TappedStep], chunks: Sequence[EpisodeChunk], bounded: bool
) -> Iterator[Episodes]:
    """The chunks, none of them empty, as pieces. `bounded` says whether RLlib rescales or clips samples."""
    by_outputs: dict[tuple[str, ...], list[EpisodeChunk]] = {}
    for chunk in chunks:
        by_outputs.setdefault(_output_names(chunk.episode), []).append(chunk)
    continuous = any(is_continuous(leaf) for _, leaf in leaf_spaces(tap.spaces["actions"]))
    for names, group in by_outputs.items():
        episodes = [chunk.episode for chunk in group]
        lengths = np.array([len(episode) for episode in episodes])
        times = spans(np.array([chunk.first for chunk in group]), lengths)
        slots = np.repeat([chunk.slot for chunk in group], lengths)
        columns = {
            name: _gather([getattr(step, name) for step in steps], times, slots)
            for name in ("obs", "actions", "rewards", "new_obs", "endings")
        }
        extras = _model_outputs(episodes, names)
        if continuous and "action_logp" in extras and not extras["action_logp"].any():
            del extras["action_logp"]  # RLlib's stand-in for a deterministic action, which has no density.
        samples = _end_to_end([episode.get_actions() for episode in episodes], episodes)
        if (bounded and continuous and "action_logp" in extras) or _differ(samples, columns["actions"]):
            extras["raw_actions"] = samples
        if steps[0].infos is not None:
            extras["infos"] = pa.array(np.array([step.infos for step in steps], object)[times, slots])
        yield build_episodes(
            ids=[str(episode.id_) for episode in episodes],
            first_t=[episode.t_started for episode in episodes],
            lengths=lengths,
            endings=columns.pop("endings")[offsets_of(lengths)[1:] - 1],
            extras=extras,
            spaces=tap.spaces,
            **columns,
        )


def _gather(batches: Sequence[Nest], times: Array, slots: Array) -> Nest:
    return map_nest(lambda *parts: np.stack(parts)[times, slots], *batches)


def _output_names(episode: Any) -> tuple[str, ...]:
    # A buffer is empty when it holds only the lookback into an earlier sample.
    counts = {name: len(values) for name, values in episode.extra_model_outputs.items() if len(values)}
    for name, count in counts.items():
        if count != len(episode):
            raise DataError(
                f"the model gave {name!r} on {count} of {len(episode)} steps, and RLlib does not say on "
                "which",
                "Return it from every forward pass.",
                place=f"episode {episode.id_}",
            )
    return tuple(counts)


def _model_outputs(episodes: Sequence[Any], names: Sequence[str]) -> dict[str, Nest]:
    return {
        f"model_{name}" if name in _TAKEN_NAMES else name: _end_to_end(
            [episode.get_extra_model_outputs(name) for episode in episodes], episodes
        )
        for name in names
    }


def _end_to_end(values: Sequence[Any], episodes: Sequence[Any]) -> Nest:
    """A copy of each episode's values in one nest. An episode holds arrays, or else a list of steps."""
    nests = [
        value if episode.is_numpy else map_nest(lambda *rows: np.array(rows), *value)
        for value, episode in zip(values, episodes, strict=True)
    ]
    return map_nest(lambda *parts: np.concatenate(parts), *nests)


def _differ(samples: Nest, actions: Nest) -> bool:
    try:
        return not all(leaves(map_nest(np.array_equal, actions, samples)))
    except (LookupError, TypeError, ValueError):  # A connector gave the action another structure.
        return True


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


class RecorderHooks:
    """The half of the callback class that needs no Ray."""

    settings: ClassVar[RunnerSettings]
    _recorder: RunnerRecorder | None = None

    def on_environment_created(self, *, env_runner: Any, **_: Any) -> None:
        # The local runner plays evaluation episodes too, when there are no runners for that.
        may_evaluate = env_runner.config.in_evaluation or not env_runner.worker_index
        if not (may_evaluate if self.settings.evaluation else not env_runner.config.in_evaluation):
            return
        if self._recorder is None:
            self._recorder = RunnerRecorder(self.settings, env_runner)
            _recorders(env_runner).append(self._recorder)
        self._recorder.attach()

    def on_episode_start(self, *, episode: Any, env_index: int, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.episode_started(episode, env_index)

    def on_episode_step(self, *, episode: Any, env_index: int, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.episode_stepped(episode, env_index)

    def on_sample_end(self, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.write()

    def on_algorithm_init(self, *, algorithm: Any, **_: Any) -> None:
        try:
            check_config(algorithm.config)
            _ask(_groups(algorithm), _failure, _CHECK_SECONDS)
        except RollbeamError:
            algorithm.cleanup()  # The caller never gets the algorithm, so cannot stop its actors.
            raise
        _close_on_stop(algorithm)
        if algorithm.eval_env_runner_group is None and algorithm.env_runner is not None:
            _mark_local_evaluation(algorithm)

    def on_train_result(self, *, algorithm: Any, **_: Any) -> None:
        _ask(_groups(algorithm), _failure, _CHECK_SECONDS)

    def on_evaluate_end(self, *, algorithm: Any, **_: Any) -> None:
        # Not the training runners: another thread may be using them.
        _ask([algorithm.eval_env_runner_group], _failure, _CHECK_SECONDS)


def _recorders(runner: Any) -> list[RunnerRecorder]:
    recorders: list[RunnerRecorder] = vars(runner).setdefault("_rollbeam_recorders", [])
    return recorders


def _failure(runner: Any) -> RollbeamError | None:
    return next((recorder.failure for recorder in _recorders(runner) if recorder.failure), None)


def _close(runner: Any) -> RollbeamError | None:
    for recorder in _recorders(runner):
        try:
            recorder.close()
        except Exception:
            if recorder.failure is None:  # Otherwise it is raised once every other writer has closed.
                raise
    return _failure(runner)


def _groups(algorithm: Any) -> list[Any]:
    return [algorithm.env_runner_group, algorithm.eval_env_runner_group]


def _ask(groups: list[Any], question: Callable[[Any], RollbeamError | None], seconds: float | None) -> None:
    """Run `question` in every runner, and raise the first failure among the answers."""
    answers = [
        answer
        for group in groups
        if group is not None
        for answer in group.foreach_env_runner(question, timeout_seconds=seconds)
    ]
    for failure in filter(None, answers):
        raise failure


def _close_on_stop(algorithm: Any) -> None:
    """RLlib has no hook for stopping, only logs what closing an environment raises, and kills its actors."""
    cleanup = algorithm.cleanup
    at_exit = functools.partial(_close_unstopped, weakref.ref(algorithm))

    def close_then_cleanup() -> None:
        atexit.unregister(at_exit)
        try:
            _ask(_groups(algorithm), _close, None)
        finally:
            cleanup()

    algorithm.cleanup = close_then_cleanup
    atexit.register(at_exit)  # Later than Ray's own handler, so it runs while the actors are alive.


def _close_unstopped(reference: Callable[[], Any]) -> None:
    import ray

    if (algorithm := reference()) is not None and ray.is_initialized():
        _ask(_groups(algorithm), _close, None)


def _mark_local_evaluation(algorithm: Any) -> None:
    """Wraps the method, because the hook for the end of an evaluation is skipped when it raises."""
    evaluate, recorders = algorithm.evaluate, _recorders(algorithm.env_runner)

    @functools.wraps(evaluate)
    def marked(*arguments: Any, **options: Any) -> Any:
        for recorder in recorders:
            recorder.evaluating = True
        try:
            return evaluate(*arguments, **options)
        finally:
            for recorder in recorders:
                recorder.evaluating = False

    algorithm.evaluate = marked


def rllib_recorder(
    path: str | os.PathLike[str],
    *,
    evaluation: bool = False,
    infos: bool = False,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    max_file_seconds: float = 60,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    images: str = "auto",
    tags: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    spool: str | os.PathLike[str] | None = None,
) -> type:
    """A class for `config.callbacks(...)` that appends every step of a single-agent run to a dataset.

    `algo.stop()` writes the tail. A failed write raises from `train()`, `evaluate()` or `stop()`. A runner
    that is killed loses its current sample and at most `max_file_seconds` before it.

    Args:
        evaluation: Record the episodes of `algo.evaluate()` instead of those of training.
        infos: Keep each step's `info`, as JSON.
        storage_options: Settings for the store's client. RLlib pickles them into checkpoints with the
            rest of the config, so leave secrets to the cloud's own environment variables.
    """
    files: dict[str, Any] = {
        "max_rows_per_file": max_rows_per_file,
        "max_file_size": max_file_size,
        "compress": compress,
        "layout": layout,
        "images": images,
        "tags": tags,
    }
    WriteOptions.create(**files)  # So that a typing mistake is reported here, not from inside an actor.
    try:
        from ray.rllib.callbacks.callbacks import RLlibCallback
    except ImportError as error:
        raise UsageError(
            f"rllib_recorder needs RLlib, which did not import ({describe(error)})",
            "Install it: pip install 'ray[rllib]'.",
        ) from error
    options = files | {
        "max_file_seconds": checked_seconds(max_file_seconds, "max_file_seconds"),
        "storage_options": storage_options,
        "spool": spool and _anchored(spool),
    }
    settings = RunnerSettings(_anchored(path), evaluation, infos, options)
    return type("RollbeamRecorder", (RecorderHooks, RLlibCallback), {"settings": settings})


def _anchored(path: str | os.PathLike[str]) -> str:
    """Tune gives each trial another working folder, so a relative path is resolved now."""
    url = os.fspath(path)
    return url if "://" in url else os.path.abspath(os.path.expanduser(url))
