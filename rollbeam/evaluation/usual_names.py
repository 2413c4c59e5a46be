"""The columns that an evaluation uses without being told to. Letter case and separators do not matter."""

import re
from collections.abc import Iterable

_ID = "(id|uuid|guid|key|hash|hashed)"
# The most telling first. A bare `client`, `device` or `player` is more often a kind than an id.
USER = (
    rf"(user|patient|customer){_ID}?",
    rf".*(user|usr|patient|customer|cust|subject|person|participant|subscriber|member|client|student){_ID}",
    r"username|(user)?email(address|hash)?|(user|patient|customer|member|account|subject)(no|nr|num|number)",
    rf"uid|mrn|(userpseudo|distinct|anonymous){_ID}",
    rf".*(account|visitor|player|learner|shopper|buyer|household|device|cookie){_ID}",
)
SESSION = (
    rf".*(session|sess){_ID}?",
    rf"sid|conversation|.*(conversation|dialog|dialogue|thread|visit|journey|trip|game|stay|encounter){_ID}",
)
MASK = (r"(?!.*next)(.*actions?masks?|(valid|legal|avail|available|allowed|possible)actions|masks?)\d*",)
TIME = (
    "timestamp",
    r"(timestamp|ts|time)(utc|ms|us|ns)|(logged|served|occurred|recorded)at",
    r"(event|log|decision|request)(date|time|timestamp|ts)",
    "date",
    "day",
)
_ANY = re.compile("|".join([*USER, *SESSION, *MASK, *TIME, "hour"]))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def is_usual(name: str) -> bool:
    return _ANY.fullmatch(_plain(name)) is not None


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The names that match the first of the patterns that any does."""
    plain = {name: _plain(name) for name in names}
    for pattern in patterns:
        if found := [name for name in plain if re.fullmatch(pattern, plain[name])]:
            return found
    return []
