"""How a policy's bad output is reported, row by row."""

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import RollbeamError


class PolicyFailure(RollbeamError):
    """A policy raised or gave something unusable. `slot` is the row of the batch at fault, if one is."""

    def __init__(self, message: str, slot: int | None = None) -> None:
        super().__init__(message)
        self.slot = slot


def refuse(bad: Array, message: str, active: Array | None = None) -> None:
    """Fail on the first active row with a true entry in `bad`."""
    if bad.any():
        rows = bad.reshape(len(bad), -1).any(axis=1)
        found = np.flatnonzero(rows if active is None else rows & active)
        if len(found):
            raise PolicyFailure(message, int(found[0]))


def screened(values: Array, bad: Array, filler: object, message: str, active: Array | None) -> Array:
    """Refuse bad entries in active rows, and put a harmless `filler` over those in the others."""
    if not bad.any():
        return values
    refuse(bad, message, active)
    return np.where(bad, np.asarray(filler), values)
