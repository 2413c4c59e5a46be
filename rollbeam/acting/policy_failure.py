"""How a policy's bad output is reported, row by row."""

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import RollbeamError


class PolicyFailure(RollbeamError):
    """A policy raised or gave something unusable. `slot` is the row of the batch at fault, if one is."""

    code = "policy_failed"

    def __init__(
        self, cause: str | Exception, remedy: str = "", *, place: object = "", slot: int | None = None
    ) -> None:
        super().__init__(cause, remedy, place=place)
        self.slot = slot


def refuse(bad: Array, cause: str, remedy: str, active: Array | None = None) -> None:
    """Fail on the first active row with a true entry in `bad`."""
    if bad.any():
        rows = bad.reshape(len(bad), -1).any(axis=1)
        found = np.flatnonzero(rows if active is None else rows & active)
        if len(found):
            raise PolicyFailure(cause, remedy, slot=int(found[0]))


def screened(
    values: Array, bad: Array, filler: object, cause: str, remedy: str, active: Array | None
) -> Array:
    """Refuse bad entries in active rows, and put a harmless `filler` over those in the others."""
    if not bad.any():
        return values
    refuse(bad, cause, remedy, active)
    return np.where(bad, np.asarray(filler), values)
