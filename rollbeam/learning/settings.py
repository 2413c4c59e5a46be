"""IMPACT's hyperparameters, some of which follow a schedule. docs/training.md explains each."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollbeam.errors import UsageError, option

# Repeated halving must not reach a 0 that it never leaves, nor repeated growth an infinity.
_KL_COEFFICIENTS = 1e-3, 1e3


@dataclass(frozen=True)
class Schedule:
    """Linear between `(timestep, value)` points, and constant before the first and after the last."""

    points: tuple[tuple[float, float], ...]

    def __post_init__(self) -> None:
        numbers = [number for point in self.points for number in point]
        rising = all(a < b for (a, _), (b, _) in itertools.pairwise(self.points))
        if not numbers or not rising or not all(0 <= number < math.inf for number in numbers):
            raise ValueError("a schedule needs rising timesteps, and finite values of 0 or more.")

    @classmethod
    def constant(cls, value: float) -> "Schedule":
        return cls(((0.0, value),))

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        """From a number, or from points such as `0:1e-3,1e6:0`."""
        if ":" not in text:
            return cls.constant(float(text))
        pairs = (point.split(":") for point in text.split(","))
        return cls(tuple((float(timestep), float(value)) for timestep, value in pairs))

    def __str__(self) -> str:
        return ",".join(f"{timestep!r}:{value!r}" for timestep, value in self.points)

    def at(self, timestep: float) -> float:
        timesteps, values = zip(*self.points, strict=True)
        return float(np.interp(timestep, timesteps, values))


@dataclass
class AdaptiveKl:
    """The weight of a KL penalty, steered so that the divergence stays near `target`. 0 stays 0."""

    coefficient: float
    target: float

    def update(self, kl: float) -> None:
        lowest, highest = _KL_COEFFICIENTS
        if kl > 2 * self.target and self.coefficient < highest:
            self.coefficient *= 1.5
        elif kl < self.target / 2 and self.coefficient > lowest:
            self.coefficient *= 0.5


def _number(default: float, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Settings:
    gamma: float = _number(0.99, 0, 1)
    trace_lambda: float = _number(0.95, 0, 1)
    lr: Schedule = field(default=Schedule.constant(1e-3))
    entropy_coeff: Schedule = field(default=Schedule.constant(0.0))
    vf_coeff: float = _number(1.0, 0)
    kl_coeff: float = _number(0.2, 0)
    kl_target: float = _number(0.02, 0)
    clip: float = _number(0.3, 0)
    grad_clip: float = _number(1.0, 1e-9)
    batch_steps: int = _number(512, 2, 1 << 20)
    buffer_batches: int = _number(8, 1, 1024)
    batch_uses: int = _number(4, 1, 1024)
    pace_actors: bool = True
    target_every: int = _number(32, 1)
    tau: float = _number(1.0, 1e-9, 1)
    hidden: int = _number(64, 1, 4096)
    lstm: bool = False

    def changed(self, texts: Mapping[str, str]) -> "Settings":
        """A copy with these settings, given as a user types them."""
        fields = {own.name: own for own in dataclasses.fields(self)}
        for name in texts.keys() - fields.keys():
            near = difflib.get_close_matches(name, fields, n=1)
            remedy = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(fields)}."
            raise UsageError(f"there is no setting {name!r}", remedy, place=option("settings"))
        return dataclasses.replace(
            self, **{name: _parsed(fields[name], text) for name, text in texts.items()}
        )

    def texts(self) -> dict[str, str]:
        return {own.name: str(getattr(self, own.name)) for own in dataclasses.fields(self)}


def _parsed(setting: dataclasses.Field[Any], text: str) -> Any:
    low, high = setting.metadata.get("range", (0, 0))
    try:
        if setting.type is Schedule:
            wanted = "a number of 0 or more, or rising timesteps with values, such as 0:1e-3,1e6:0"
            return Schedule.parse(text)
        if setting.type is bool:
            wanted = "true or false"
            return {"true": True, "false": False}[text.strip().lower()]
        wanted = f"a {'whole ' if setting.type is int else ''}number from {low:,}"
        wanted += f" to {high:,}" if high < math.inf else " up"
        value = float(text)
        if low <= value <= high and math.isfinite(value) and (setting.type is float or value.is_integer()):
            return value if setting.type is float else int(value)
    except (ValueError, KeyError):
        pass
    raise UsageError(f"{option('settings', {setting.name: text})} is not valid", f"Give {wanted}.")
