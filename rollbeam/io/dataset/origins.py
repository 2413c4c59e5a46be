"""What a dataset may keep of an environment's arguments, any text of which could be a secret."""

from typing import Any

from rollbeam.io.storage.secrets import HIDDEN, masked


def kept_kwargs(env: str, kwargs: Any) -> Any:
    """The arguments, given as JSON, without their text. Gymnasium's own environments need no secrets."""
    kwargs = masked(kwargs)
    hidden = _without_text(kwargs)
    return kwargs if hidden == kwargs or _is_gymnasiums(env) else hidden


def without_secrets(origin: dict[str, Any]) -> dict[str, Any]:
    """An origin of format version 1, which told secrets by name only, as it would be stored today."""
    kept: dict[str, Any] = {}
    if "env_kwargs" in origin:
        kept["env_kwargs"] = kept_kwargs(str(origin.get("env")), origin["env_kwargs"])
    if "from" in origin:
        kept["from"] = list(map(without_secrets, origin["from"]))
    return origin | kept


def _without_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: member if key == "$float" else _without_text(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_without_text, value))
    return HIDDEN if isinstance(value, str) else value


def _is_gymnasiums(env: str) -> bool:
    import gymnasium

    return str(getattr(gymnasium.registry.get(env), "entry_point", "")).startswith("gymnasium.envs.")
