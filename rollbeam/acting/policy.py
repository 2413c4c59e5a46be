"""What every policy is: one object that both acts and scores logged actions."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rollbeam.acting.distributions import Distribution
from rollbeam.acting.policy_options import PolicyOptions
from rollbeam.acting.state_buffer import StateBuffer
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Space


@dataclass
class Prediction:
    """A policy's answer for a batch of observations."""

    parts: Sequence[Distribution]  # One for each leaf of the action space.
    columns: dict[str, Nest] = field(default_factory=dict)  # To record. Nobody else holds these arrays.
    outputs: dict[str, Nest] = field(default_factory=dict)  # The next step's `prev_outputs`.
    chosen: bool = False  # The policy gave actions, not a distribution.
    chosen_logp: Array | None = None


class Policy(abc.ABC):
    """Maps a batch of observations, with its memory of each episode, to action distributions.

    `is_recurrent` is true if it uses that memory: its state, or the previous action, reward or outputs.
    """

    initial_state: Nest | None = None
    is_recurrent = False
    uses_rewards = False

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        self.name, self.options = name, options
        self.observation_space, self.action_space = observation_space, action_space

    def new_buffer(self, slots: int) -> StateBuffer:
        return StateBuffer(slots, self.action_space, self.initial_state)

    @abc.abstractmethod
    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        """Answer for as many rows as `buffer` has slots. Only the `active` rows have to be valid.

        Raises:
            PolicyFailure: The model raised, or its output is unusable.
        """
