"""What a batch's or file's columns mean."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollbeam.episodes.spaces import Space, space_from_json, space_to_json

# `to_transitions` derives these four from the pieces; an Episodes batch does not hold them per row.
PIECE_COLUMNS = ("eps_id", "t", "terminateds", "truncateds")
STEP_COLUMNS = ("obs", "actions", "rewards", "new_obs")
RESERVED_COLUMNS = (*PIECE_COLUMNS, *STEP_COLUMNS)


class OutcomeFilter(NamedTuple):
    """A condition that chose episodes by how they turned out, from a source of `source_steps`, if known."""

    condition: str
    by_reward: bool
    source_steps: int | None


@dataclass(frozen=True)
class Spec:
    """Spaces by column name: always `obs` and `actions`, and any other column that is not a plain scalar.

    `actions_as_logged` marks imported actions that may not be what the environment received.
    The last two tell an evaluation how a reader chose the episodes, and whether it took their ends from
    `--done-means`. They are never stored.
    """

    spaces: Mapping[str, Space]
    actions_as_logged: bool = False
    outcome_filter: OutcomeFilter | None = dataclasses.field(default=None, compare=False)
    ends_assumed: bool = dataclasses.field(default=False, compare=False)

    @property
    def observation(self) -> Space:
        return self.spaces["obs"]

    @property
    def action(self) -> Space:
        return self.spaces["actions"]

    def space(self, column: str) -> Space | None:
        return self.spaces.get("obs" if column == "new_obs" else column)

    def to_json(self) -> dict[str, Any]:
        return {
            "spaces": {name: space_to_json(space) for name, space in self.spaces.items()},
            "actions_as_logged": self.actions_as_logged,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Spec":
        spaces = {name: space_from_json(space) for name, space in document["spaces"].items()}
        return cls(spaces, bool(document["actions_as_logged"]))

    @functools.cached_property
    def encoded(self) -> bytes:
        return json.dumps(self.to_json(), separators=(",", ":")).encode()


@functools.lru_cache(maxsize=64)
def decode_spec(encoded: bytes) -> Spec:
    return Spec.from_json(json.loads(encoded))
