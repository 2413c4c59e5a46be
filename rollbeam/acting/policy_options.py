"""The options that follow a policy after commas, or that an ONNX file holds as metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbeam.acting.bounds import Route
from rollbeam.errors import UsageError

# An output with one of these names says what the policy's distribution is.
OUTPUT_KINDS = ("logits", "probs", "q_values", "gaussian", "action_dist_inputs", "mean", "actions")
_ROUTES = {"clip": Route.CLIP, "squash": Route.SQUASH, "rescale": Route.RESCALE}


@dataclass(frozen=True)
class PolicyOptions:
    """The options that follow a policy's name. None, or an empty tuple, is an option that was not given."""

    output: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    epsilon: float | None = None
    bounds: Route | None = None
    mask: str | None = None
    logged: Route | None = None
    version: str | None = None
    vecnormalize: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, str], valid: Sequence[str], place: str) -> "PolicyOptions":
        values: dict[str, Any] = {}
        for name, text in given.items():
            if name not in valid:
                raise UsageError(f"there is no option {name!r} here", f"Use {', '.join(valid)}.", place=place)
            try:
                values[name] = _value(name, text)
            except ValueError as error:
                raise UsageError(f"{name}={text} is not valid", f"Give {error}.", place=place) from None
        return cls(**values)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, ())}


def _value(name: str, text: str) -> Any:
    if name in ("bounds", "logged"):
        routes = _ROUTES if name == "bounds" else {**_ROUTES, "action": Route.ACTION}
        if text not in routes:
            raise ValueError(f"one of {', '.join(routes)}")
        return routes[text]
    if name == "epsilon":
        try:
            if 0 <= float(text) <= 1:
                return float(text)
        except ValueError:
            pass
        raise ValueError("a number from 0 to 1")
    if not text:
        raise ValueError("a value")
    if name not in ("output", "inputs"):
        return text
    names = tuple(part.strip() for part in text.split("+"))
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("different names joined by +")
    if name == "output" and not set(names) & set(OUTPUT_KINDS):
        raise ValueError("logits, probs, q_values, gaussian, mean+log_std, action_dist_inputs or actions")
    return names
