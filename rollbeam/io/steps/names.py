"""Matching a table's column names to ours: by the user's mapping, by usual names and by prefixes."""

import fnmatch
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from rollbeam.episodes.nests import natural_key
from rollbeam.episodes.schema import RESERVED_COLUMNS, STEP_FROM_1
from rollbeam.errors import DataError, UsageError, Wording, mapped, wording

UserMapping: TypeAlias = Mapping[str, str | Sequence[str]]
FLAGS = ("terminateds", "truncateds", "dones", "not_dones")
# These tell episodes apart without naming them, and so are kept as columns too.
LABELS = ("env_id", "episode_counter")
# The columns that a container adds for what it knows: each row's episode, as counted in the file, its step,
# and its `Ending`, which is unknown where an episode stops and the flags may say why.
NUMBER, STEP, ENDING = "\0episode", "\0step", "\0ending"
KEYS = ("eps_id", "t", "sequence_number", "episode_starts", *FLAGS, *LABELS, NUMBER, ENDING)
# In order of preference, in lower case and without separators.
_OBS = "obs observation observations state states statefeatures currentstate currentobs context features s"
_USUAL = {
    role: names.split()
    for role, names in {
        "eps_id": "epsid episodeid episode episodeindex episodeidx episodenumber episodenum episodeno mdpid "
        "trajectoryid trajid trajectory traj rolloutid epid ep",
        "t": "t step timestep stepindex stepidx stepid stepnumber stepnum stepno episodestep frameindex",
        "sequence_number": "sequencenumber globalstep",
        "obs": _OBS,
        "new_obs": " ".join(f"{word}{name}" for name in _OBS.split() for word in ("new", "next"))
        + " sp sprime stateprime obsprime obstp1",
        "actions": "actions action act acts actiontaken chosenaction actionid actionindex a",
        "rewards": "rewards reward rew rews nextreward r",
        "terminateds": "terminateds terminated termination terminations isterminated",
        "truncateds": "truncateds truncated truncation truncations istruncated timeouts timeout "
        "timelimittruncated",
        "dones": "dones done isdone nextdone episodedone episodeterminals islast donesfloat terminals "
        "terminal isterminal",
        "not_dones": "notdones notdone notterminal notterminals nonterminal nonterminals",
        "episode_starts": "episodestarts episodestart isfirst",
        "env_id": "envid envids envindex envidx envnum envrank",
        "episode_counter": "",
        "action_logp": "actionlogp actionlogprob logp logprob logprobs logprobability",
        "action_prob": "actionprob actionprobability propensity propensityscore pscore",
        "timestamp": "timestamp datetime time eventtime eventtimestamp ts createdat date",
        "infos": "infos info",
    }.items()
}
# Too common to mean an action or a reward unless both are there.
_BANDIT = {"actions": ["arm", "chosenarm", "armid", "itemid"], "rewards": ["click", "clicked"]}
_ANY_END = ("episodeterminals", "islast")  # Beside these, a terminal flag means termination.
_SPREAD = ("new_obs", "obs", "actions")
_PREFIXES = {
    "new_obs": re.compile(r"(next|new)[\W_]?(obs|observation|state)[\W_]", re.IGNORECASE),
    "obs": re.compile(r"(obs|observation|state|context)[\W_](?!(in|out|values?)$)", re.IGNORECASE),
    "actions": re.compile(r"action[\W_](?!dist|mask|prob|log|value|space)", re.IGNORECASE),
}
_STEM = re.compile(r"^(next|new)?(observations?|obs|states?|context|features?|actions?|act|[sa](?=\d))?")
_NUMBERED = re.compile(r"(\D+)\d+")
_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_0__")
_EPISODE_NAME = re.compile(r"(episode|ep|demo|traj|trajectory|trial)[\W_]?\d", re.IGNORECASE)
_SHOWN = 30


@dataclass(frozen=True)
class Roles:
    """Which of a table's columns play which role.

    `columns` has the table's columns for each of ours, and `extras` the table's for each one that is kept.

    `unmatched` has what `--map` named in vain, and `remarks` the choices that the user should hear of.
    """

    names: tuple[str, ...]
    columns: Mapping[str, tuple[str, ...]]
    extras: Mapping[str, str]
    unmatched: tuple[tuple[str, str], ...]
    remarks: tuple[str, ...]

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    @property
    def has_ends(self) -> bool:
        return any(flag in self for flag in (*FLAGS, ENDING))

    @property
    def has_done(self) -> bool:
        """Whether a flag ends episodes without saying why."""
        return "dones" in self or "not_dones" in self

    @property
    def hides_timeouts(self) -> bool:
        """Whether flags mark terminations, and none is meant for truncations."""
        return "truncateds" not in self and (self.has_done or "terminateds" in self)

    @property
    def has_steps(self) -> bool:
        return "t" in self or "sequence_number" in self

    @property
    def looks_like_steps(self) -> bool:
        """False for a table of something else, such as items or episode returns."""
        found = self.columns.keys() - {"timestamp", "infos", *LABELS, NUMBER, ENDING}
        return len(found) > 1 and ("actions" in found or "obs" in found)

    @property
    def fault(self) -> DataError | None:
        """Why these columns do not make steps."""
        listed = f"The columns are {shown(self.names)}"
        if self.unmatched:
            return DataError(
                f"no column matches {mapped(*self.unmatched[0])}. {listed}", "Name one of those."
            )
        if "actions" not in self:
            return DataError(
                f"no column has a usual name for the action. {listed}", f"Name it with {mapped('actions')}."
            )
        if not self.looks_like_steps:
            return DataError(
                f"only the action has a usual name. {listed}", f"Add {mapped('obs')} or {mapped('rewards')}."
            )
        return None


def is_episode_name(name: str) -> bool:
    """Whether a file or group of this name holds one episode, as `episode_3.hdf5` and `demo_0` do."""
    return _EPISODE_NAME.match(name) is not None


def shown(names: Sequence[str]) -> str:
    names = [name for name in names if name not in (NUMBER, STEP, ENDING)]
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(repr(name[:60]) for name in names[:_SHOWN]) + more


def _plain(name: str) -> str:
    text = re.sub(r"[\W_]+", "", name.casefold().replace("'", "next"))
    text = text[:-3] if name.endswith("_buf") else text
    return f"next{text[:-4]}" if text.endswith("next") else text


def _role_named(name: str) -> str:
    for role, usual in _USUAL.items():
        if name == role or _plain(name) in usual:
            return role
    raise UsageError(
        "there is no such column of ours", f"Choose from {', '.join(_USUAL)}.", place=mapped(name, "...")
    )


def by_role(mapping: UserMapping) -> dict[str, str | Sequence[str]]:
    """The mapping with our own name for each role."""
    return {_role_named(ours): theirs for ours, theirs in mapping.items()}


def _in_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: natural_key(name.casefold()))


def as_path(name: str) -> str:
    """A name as it is compared with a mapping's: in one letter case, and with dots for slashes."""
    return name.casefold().lstrip("/").replace("/", ".")


def _matches(pattern: str, names: Sequence[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    folded = as_path(pattern)
    found = [name for name in names if as_path(name) == folded]
    return found[:1] or _in_order([name for name in names if fnmatch.fnmatchcase(as_path(name), folded)])


def unmatched_paths(names: Sequence[str], mapping: UserMapping) -> list[str]:
    """What the mapping names that is no column, and so may lie inside one."""
    patterns = (pattern for theirs in mapping.values() for pattern in _patterns(theirs, names))
    return [as_path(pattern) for pattern in patterns if not _matches(pattern, names)]


def leads_into(name: str, paths: Sequence[str]) -> bool:
    """Whether one of the `unmatched_paths` names something inside this column."""
    depth = as_path(name).count(".") + 1
    heads = (path.split(".") for path in paths)
    return any(head[depth:] and fnmatch.fnmatchcase(as_path(name), ".".join(head[:depth])) for head in heads)


def _patterns(theirs: str | Sequence[str], names: Sequence[str]) -> list[str]:
    if not isinstance(theirs, str):
        return list(theirs)
    if theirs and theirs in names:
        return [theirs]
    return [] if theirs.strip() in ("", "none") else [part.strip() for part in theirs.split(",")]


def find_roles(names: Sequence[str], mapping: UserMapping) -> Roles:
    """Find the role of each of a table's columns.

    The user's mapping first, then usual names, then numbered columns, then columns with a usual prefix.
    """
    pairs = tuple((ours, each if isinstance(each, str) else tuple(each)) for ours, each in mapping.items())
    return _find_roles(tuple(names), pairs, wording.get())


@functools.lru_cache(maxsize=32)
def _find_roles(
    names: tuple[str, ...], pairs: tuple[tuple[str, str | Sequence[str]], ...], _: Wording
) -> Roles:
    """Many small files or groups have the same columns. The remarks depend on the wording."""
    chosen: dict[str, list[str]] = {}
    unmatched, remarks = [], []
    for ours, theirs in pairs:
        role, patterns = _role_named(ours), _patterns(theirs, names)
        found = [_matches(pattern, names) for pattern in patterns]
        unmatched += [(ours, pattern) for pattern, hits in zip(patterns, found, strict=True) if not hits]
        chosen[role] = list(dict.fromkeys(name for hits in found for name in hits))
        if len(chosen[role]) > 1 and role not in (*_SPREAD, "eps_id"):
            raise DataError(
                f"{mapped(ours, ','.join(patterns))} matches {shown(chosen[role])}", "Name one column."
            )
    given = {role for role, columns in chosen.items() if columns}
    for pair in ({"t", "sequence_number"}, {"action_logp", "action_prob"}):
        if given & pair:
            chosen |= {role: [] for role in pair - given}
    if "episode_counter" in given:
        chosen.setdefault("eps_id", [])
    chosen |= {name: [name] for name in (NUMBER, ENDING) if name in names}
    if NUMBER in names:
        chosen |= {role: [] for role in ("eps_id", "t", "sequence_number", *LABELS)}
    elif STEP in names:
        chosen |= {"t": [STEP], "sequence_number": []}
    taken = {name for columns in chosen.values() for name in columns}
    plain = {name: _plain(name) for name in names}
    free: dict[str, list[str]] = {}
    for name in names:
        if name not in taken:
            free.setdefault(plain[name], []).append(name)

    def usual(candidates: Sequence[str]) -> list[str]:
        return [name for candidate in candidates for name in free.get(candidate, ()) if name not in taken]

    def take(role: str, columns: Sequence[str]) -> None:
        if columns and role not in chosen:
            chosen[role] = list(columns)
            taken.update(columns)

    for role, candidates in _USUAL.items():
        rival = {"sequence_number": "t", "action_prob": "action_logp"}.get(role, "")
        hits = [] if role in chosen or chosen.get(rival) else usual(candidates)
        if role == "dones" and hits and "terminal" in plain[hits[0]] and chosen.get("truncateds"):
            take("terminateds", hits[:1])  # Beside timeouts it means termination; alone, often any end.
        else:
            take(role, hits[:1])
        if role == "dones" and hits[1:] and plain[hits[0]] in _ANY_END and "terminal" in plain[hits[1]]:
            take("terminateds", [hits.pop(1)])
        if role == "new_obs" and chosen.get("obs") and not usual(["obs0", "obs1", "obs3"]):
            take(role, usual(["obs2"])[:1])  # As in Spinning Up's buffers.
        if len(hits) > 1 and role != "timestamp":
            remarks.append(
                f"Column {hits[0]!r} is read as {role}, and {hits[1]!r} is kept beside it. To change that, "
                f"add {mapped(role)}."
            )
    stems = {name: match[1] for name in names if (match := _NUMBERED.fullmatch(plain[name]))}
    for role in _SPREAD:
        for stem in (*_USUAL[role], *(name.removesuffix("s") for name in _USUAL[role])):
            take(role, _in_order([name for name in stems if stems[name] == stem and name not in taken]))
    bandit = {role: chosen.get(role) or usual(candidates)[:1] for role, candidates in _BANDIT.items()}
    if all(bandit.values()):
        for role, columns in bandit.items():
            take(role, columns)
    for role in _SPREAD:
        hits = _in_order([name for name in names if name not in taken and _PREFIXES[role].match(name)])
        if hits and role not in chosen and (role != "actions" or chosen.get("obs")):
            take(role, hits)
            remarks.append(
                f"{role} is read from {shown(hits)}. To change that, add {mapped(role, 'A,B,...')}"
            )
    roles = {role: tuple(columns) for role, columns in chosen.items() if columns}
    taken -= {name for role in LABELS for name in roles.get(role, ())}
    others = [name for name in names if name not in taken and not _INDEX.fullmatch(name)]
    extras = _extras(others, roles.keys() - LABELS)
    remarks += [
        f"Column {theirs!r} is kept as {ours!r}, since its name is one of ours."
        for ours, theirs in extras.items()
        if ours != theirs
    ]
    return Roles(tuple(names), roles, extras, tuple(unmatched), tuple(remarks))


def vector_names(tables: Sequence[Roles], held: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """For the roles that several columns play, their names: the dataset's, or else the first table's."""
    found = {
        role: each.columns.get(role, ())
        for each in reversed(tables)
        for role in ("obs", "actions")
        if each.columns.get(role, ())[1:]
    }
    return {role: held.get(role, names) for role, names in found.items()}


def _feature(name: str) -> str:
    """What a vector's column stands for, so that `obs_speed` is `State Speed` and `next_obs_speed`."""
    return _STEM.sub("", _plain(name)) or _plain(name)


def aligned(roles: Roles, vectors: Mapping[str, tuple[str, ...]]) -> Roles:
    """`roles` with the columns of each vector in the order of these names.

    Raises:
        DataError: The table's vector is made of other columns.
    """
    columns = dict(roles.columns)
    for role, names in vectors.items():
        if not (own := columns.get(role, ()))[1:]:
            continue
        if (order := _order_of(own, names)) is None:
            raise DataError(
                f"{role} is read from {shown(own)}, but in the other rows from {shown(names)}",
                f"Choose the same columns with {mapped(role, 'A,B,...')}, rename them, or convert this file "
                "into a dataset of its own.",
            )
        columns[role] = tuple(own[place] for place in order)
        if role == "obs" and len(following := columns.get("new_obs", ())) == len(own):
            columns["new_obs"] = tuple(following[place] for place in _order_of(following, names) or order)
    return replace(roles, columns=columns)


def _order_of(own: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Where each of `names` is among `own`, if they are the same columns."""
    for key in (str, _feature):
        places = {key(name): place for place, name in enumerate(own)}
        if len(own) == len(names) == len(places) and places.keys() == set(map(key, names)):
            return [places[key(name)] for name in names]
    return None


def _extras(names: Sequence[str], roles: Collection[str]) -> dict[str, str]:
    ours = {*RESERVED_COLUMNS, *roles, "action_logp", "sequence_number", "infos", STEP_FROM_1}
    extras, used = {}, set(names)
    for name in names:
        kept = name
        # In any letter case, since SQL engines that read the dataset ignore it.
        while kept.casefold() in ours or (kept != name and kept in used):
            kept = f"source_{kept}"
        used.add(kept)
        extras[kept] = name
    return extras
