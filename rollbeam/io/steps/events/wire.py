"""Encoding and parsing step events. Producers import this, so it loads neither Arrow nor Beam."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from rollbeam.episodes.infos import encode_info
from rollbeam.errors import DataError, describe
from rollbeam.io.msgpack_arrays import decode_array, encode_array, is_encoded_array

# What an event without `format_version` has. It is apart from the dataset's, since producers upgrade last.
_EVENT_VERSION = 1
MAX_EVENT_BYTES = 10_000_000  # As for a Pub/Sub message.
_MAX_ID_BYTES = 1024
_MAX_T = 2**53
# msgpack makes room for a list before it reads the items.
_MAX_LIST_ITEMS = 1 << 20
_MSGPACK_MAP = re.compile(rb"[\x80-\x8f\xde\xdf]")
# As extra columns these would pass unnoticed, and leave episodes without ends or rewards.
_NEAR_MISSES = {
    "action": "actions",
    "reward": "rewards",
    "next_obs": "new_obs",
    "terminated": "terminateds",
    "truncated": "truncateds",
    "done": "terminateds",
    "dones": "terminateds",
    "info": "infos",
}


def encode_step(
    eps_id: str | int,
    t: int,
    *,
    obs: Any,
    actions: Any,
    rewards: float | None = None,
    new_obs: Any = None,
    terminateds: bool | None = False,
    truncateds: bool | None = False,
    infos: Mapping[Any, Any] | None = None,
    **outputs: Any,
) -> bytes:
    """One step as an event for `AssembleEpisodes`, in msgpack-numpy's format. Arrays keep their dtype.

    The keywords are the dataset's columns. Sending an event twice does no harm.

    Args:
        eps_id: Unique in the dataset, across all producers.
        t: The step within the episode, from 0.
        obs: What the agent saw: numbers, arrays, text, or dicts and tuples of them. `actions` likewise.
        new_obs: What followed. On the last step it is the final observation, never the next reset's.
        terminateds: With `truncateds`, marks the last step. None for both is an end for an unknown reason.
        outputs: More columns, such as `action_logp`.

    Raises:
        RollbeamError: A value cannot be encoded, or the event is over 10 MB.
    """
    fields = {"eps_id": eps_id, "t": t, "obs": obs, "actions": actions, "rewards": rewards}
    fields |= {"new_obs": new_obs, "terminateds": terminateds, "truncateds": truncateds, **outputs}
    place = "episode {}, step {}".format(*_identified(fields))
    try:
        if infos is not None:
            fields["infos"] = encode_info(infos)
        event = bytes(msgpack.packb(fields, default=_packable))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"a value cannot be encoded ({describe(error)})",
            "Use numbers, arrays of numbers, text, and dicts and tuples of those.",
            place=place,
        ) from error
    _check_size(event, f"{place}: the event")
    return event


def parse(event: bytes) -> tuple[str, int, dict[str, Any]]:
    """An event's episode, its step and its other fields. Nothing in it is unpickled or run."""
    _check_size(event, "the event")
    try:
        if _MSGPACK_MAP.match(event):
            fields = msgpack.unpackb(
                event, object_hook=_restored, strict_map_key=False, max_array_len=_MAX_LIST_ITEMS
            )
        else:
            fields = json.loads(event)
    except DataError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DataError(
            f"the event is neither a msgpack map nor JSON ({describe(error)})", "Make it with encode_step."
        ) from error
    if not isinstance(fields, dict) or not all(isinstance(name, str) for name in fields):
        raise DataError("the event is not a map from column names to values", "Send one step in each event.")
    version = fields.pop("format_version", None)
    if version is not None and not (_is_whole(version) and version == _EVENT_VERSION):
        raise DataError(
            f"the event's format_version is {shown(version)}, and this Rollbeam reads version "
            f"{_EVENT_VERSION}",
            "Upgrade Rollbeam, and send the event again.",
        )
    eps_id, t = _identified(fields)
    del fields["eps_id"], fields["t"]
    if fields.get("action_logp") is None and (chance := fields.pop("action_prob", None)) is not None:
        if not (isinstance(chance, int | float | np.number) and chance > 0):
            place = f"episode {eps_id}, step {t}"
            raise DataError(f"action_prob is {shown(chance)}", "Send a number above 0.", place=place)
        fields["action_logp"] = float(np.log(np.float64(chance)))
    return eps_id, t, fields


def _identified(fields: Mapping[str, Any]) -> tuple[str, int]:
    eps_id, t = fields.get("eps_id"), fields.get("t")
    if _is_whole(eps_id):
        eps_id = str(eps_id)
    if not (isinstance(eps_id, str) and eps_id.isprintable() and 0 < len(eps_id.encode()) <= _MAX_ID_BYTES):
        raise DataError(
            f"eps_id is {shown(eps_id)}",
            f"Give a whole number, or printable text of up to {_MAX_ID_BYTES:,} bytes.",
        )
    step: Any = int(t) if isinstance(t, float) and t.is_integer() else t
    if not (_is_whole(step) and 0 <= step < _MAX_T):
        raise DataError(
            f"t is {shown(t)}", "Give the step's number, counted from 0.", place=f"episode {eps_id}"
        )
    for name in sorted(fields.keys() & _NEAR_MISSES.keys()):
        raise DataError(
            f"it has {name!r}", f"Name it {_NEAR_MISSES[name]!r}.", place=f"episode {eps_id}, step {step}"
        )
    return str(eps_id), int(step)


def shown(value: Any) -> str:
    """A short description of a value that may be huge."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, dict):
        return f"a map with the keys {list(value)[:8]!r:.100}"
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    return "missing" if value is None else f"{value!r:.60}"


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _check_size(event: bytes, what: str) -> None:
    if len(event) > MAX_EVENT_BYTES:
        raise DataError(
            f"{what} is {len(event):,} bytes, over the limit of {MAX_EVENT_BYTES:,}",
            "Leave out new_obs on all steps but the last, or send smaller observations.",
        )


def _packable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        raise TypeError(f"it is {shown(value)}")
    if np.ma.is_masked(value):
        raise TypeError("it is masked, and only a whole column can be unknown: give None")
    return encode_array(value)


def _restored(found: dict[Any, Any]) -> Any:
    return decode_array(found)[()] if is_encoded_array(found) else found
