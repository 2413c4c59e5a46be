"""The policies that need no model: `random` and a table of probabilities."""

import json
from dataclasses import dataclass

import numpy as np

from rollbeam.acting.bounds import Logged
from rollbeam.acting.distributions import Draw
from rollbeam.acting.heads import SUM_TOLERANCE
from rollbeam.acting.model_policy import ModelPolicy, mask_leaves
from rollbeam.acting.policy import Policy, Prediction
from rollbeam.acting.policy_failure import PolicyFailure, screened
from rollbeam.acting.policy_options import PolicyOptions
from rollbeam.acting.space_leaves import declare_spaces, is_declared, split, value_counts
from rollbeam.acting.state_buffer import StateBuffer
from rollbeam.acting.uniform import RandomIntegers, RandomReals, RandomText, uniform_over
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Discrete, MultiDiscrete, Space, Tensor, leaf_spaces
from rollbeam.errors import describe, option

NO_BEST_ACTION = "random has no best action, so it cannot be deterministic", "Give a model, or let it sample."


@dataclass
class _Rows:
    """One of `random`'s distributions, for a number of rows."""

    uniform: RandomIntegers | RandomReals | RandomText
    rows: int

    def sample(self, rng: np.random.Generator) -> Draw:
        return self.uniform.draw(rng, self.rows)

    def mode(self) -> Draw:
        raise PolicyFailure(*NO_BEST_ACTION)

    def log_prob(self, logged: Logged) -> Array:
        return self.uniform.log_prob(logged)


class RandomPolicy(Policy):
    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self._uniforms = [uniform_over(leaf) for _, leaf in leaf_spaces(action_space)]

    def for_rows(self, rows: int) -> Prediction:
        return Prediction([_Rows(uniform, rows) for uniform in self._uniforms])

    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        return self.for_rows(len(buffer.prev_reward))


class MaskedRandomPolicy(ModelPolicy):
    """Uniform over the actions that the observation's mask allows."""

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self.expect_outputs(["logits"])
        self._width = 0
        for _, leaf in leaf_spaces(action_space):
            if not isinstance(leaf, Discrete | MultiDiscrete):
                raise PolicyFailure(f"a mask cannot apply to {leaf}", "Append ,mask=none to the policy.")
            self._width += sum(value_counts(leaf))
        self.expect_width(self._width)

    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        return {"logits": np.zeros((len(buffer.prev_reward), self._width))}

    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        return Prediction(super().predict(obs, buffer, active, rng).parts)


def load_random(name: str, observation_space: Space, action_space: Space, options: PolicyOptions) -> Policy:
    if not all(is_declared(leaf) for _, leaf in leaf_spaces(action_space)):
        raise PolicyFailure(
            "the logs do not say what values the actions can take",
            f"{declare_spaces()} For a few choices, list them with {option('action_names', 'A,B,...')}",
        )
    masked = options.mask not in (None, "none") or mask_leaves(observation_space, options.mask)
    return (MaskedRandomPolicy if masked else RandomPolicy)(name, observation_space, action_space, options)


class TablePolicy(ModelPolicy):
    """A policy given as a table of probabilities.

    `probs[state][action]`, with one level of states for each leaf of the observation, or none.
    """

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions, data: bytes
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self._probs = _read_table(data)
        found = enumerate(leaf for _, leaf in leaf_spaces(observation_space))
        self._states = {position: leaf for position, leaf in found if position not in self.mask_leaves}
        counts = self._probs.shape[:-1]
        if not counts:
            self._states = {}
        if len(counts) != len(self._states) or not all(
            leaf.n == count if isinstance(leaf, Discrete) else type(leaf) is Tensor and leaf.size == 1
            for leaf, count in zip(self._states.values(), counts, strict=True)
        ):
            raise PolicyFailure(
                f"the table has {' x '.join(map(str, counts))} states, but the observations are "
                f"{observation_space}. A table needs Discrete observations and a row for each",
                'For the same probabilities everywhere, write one flat list: {"probs": [0.5, 0.5]}.',
            )
        self.expect_outputs(["probs"])
        self.expect_width(self._probs.shape[-1])

    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        found, indices = split(obs, self.observation_space), []
        for (position, leaf), count in zip(self._states.items(), self._probs.shape, strict=False):
            index = np.asarray(found[position]).ravel() - np.int64(getattr(leaf, "start", 0))
            wrong = (index < 0) | (index >= count)
            if index.dtype.kind == "f":
                wrong |= index % 1 != 0
            message = (f"the observation is not one of the table's {count} states", "Add a row for it.")
            indices.append(screened(index, wrong, 0, *message, active).astype(np.intp, copy=False))
        probs = self._probs[tuple(indices)] if indices else np.tile(self._probs, (len(buffer.prev_reward), 1))
        return {"probs": probs}


def _read_table(data: bytes) -> Array:
    form = 'Write {"probs": [[0.5, 0.5], ...]}, with a row of equal length for each state.'
    try:
        probs = np.array(json.loads(data)["probs"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise PolicyFailure(f"it is not a table of probabilities ({describe(error)})", form) from error
    if not probs.ndim or not probs.size or probs.dtype.kind not in "iuf":
        raise PolicyFailure("probs is not a list of rows of numbers", form)
    wrong = ~((probs >= 0).all(axis=-1) & (np.abs(probs.sum(axis=-1) - 1) <= SUM_TOLERANCE))
    if wrong.any():
        state = np.argwhere(wrong)[0].tolist()
        raise PolicyFailure(
            f"probs{''.join(f'[{index}]' for index in state)} has the sum {probs[tuple(state)].sum():g} "
            f"and the least value {probs[tuple(state)].min():g}",
            "Make each row sum to 1, with nothing negative.",
        )
    return probs.astype(np.float64)
