"""Joins what an RLlib runner's environments saw with what its model gave.

RLlib's episodes are not enough alone: connectors overwrite their observations, they hold the sample rather
than the action, and unfinished ones can be thrown away. So steps come from a tap on the vector environment,
and only ids, `t`, samples and model outputs from the episodes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.batch import Episodes, build_episodes, offsets_of, spans
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.infos import encode_info, slot_info
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import leaf_spaces
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.errors import DataError, UsageError

_TAKEN_NAMES = (*RESERVED_COLUMNS, "raw_actions", "infos")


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
