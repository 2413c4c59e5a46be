"""Assembling ordered steps into episodes: where each begins and ends, and how it continues earlier runs."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import is_known, same_bytes
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import STEP_FROM_1
from rollbeam.episodes.spaces import Space
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.dataset.identity import step_digests
from rollbeam.io.dataset.index import Earlier
from rollbeam.io.dataset.stats import LastRow
from rollbeam.io.sources.contract import History, Notes, Places, ReadOptions, skippable
from rollbeam.io.sources.discovery import log_name, path_order, with_folder_columns
from rollbeam.io.steps.inference import TableLayout
from rollbeam.io.steps.names import NUMBER, Roles, find_roles
from rollbeam.io.steps.numbers import mask_of
from rollbeam.io.steps.rows import UNSAID, Origin, Reject, has_ended, unflagged_end
from rollbeam.io.steps.timeouts import Timeouts
from rollbeam.io.steps.typed import KEY_SCHEMA, TypedSteps
from rollbeam.io.storage.location import Location

_START_AGAIN = "Converted steps cannot be renumbered, so convert all files into a new dataset"


def explain_endings(batch: Episodes, options: ReadOptions) -> Episodes:
    """An episode of exactly the time limit was truncated; a shorter one that ended was terminated."""
    if options.done_means is None and options.time_limit is None:
        return batch
    endings, unknown = batch.endings.copy(), batch.endings == Ending.UNKNOWN
    endings[unknown] = Ending.TRUNCATED if options.done_means == "truncated" else Ending.TERMINATED
    if options.time_limit is not None:
        lengths = batch.first_t + batch.lengths
        if (longer := np.flatnonzero(lengths > options.time_limit)).size:
            raise DataError(
                f"episode {batch.id_column[int(longer[0])].as_py()} has at least {lengths[longer[0]]} "
                f"steps, more than {option('time_limit', options.time_limit)}",
                "Give the environment's real limit.",
            )
        endings[(lengths == options.time_limit) & (unknown | (endings == Ending.OPEN))] = Ending.TRUNCATED
    return replace(batch, endings=endings)


def earlier_episodes(history: History, hashes: Array | None, roots: Sequence[Location]) -> dict[int, Earlier]:
    """As `History.earlier`, with the `folder` of each episode that has a last row."""

    @functools.cache
    def folder_of(key: str) -> str:
        parent = Location(key).parent
        return next((root for root in roots if parent.is_within(root)), parent).url

    return {
        key: each._replace(folder=folder_of(each.last_row.source)) if each.last_row else each
        for key, each in history.earlier(hashes).items()
    }


class Continuation:
    """The episodes that earlier runs left unfinished, for new rows to continue.

    Each array has an item for each earlier episode, and a last one that stands for any new episode.
    """

    def __init__(self, earlier: Mapping[int, Earlier], files: Sequence[str]) -> None:
        self._ids, self._episodes = pa.array(list(earlier), pa.uint64()), [*earlier.values(), Earlier()]
        self._files = files
        self._next_t = np.array([each.next_t for each in self._episodes], np.int64)
        self._ended = np.array([each.has_ended for each in self._episodes])
        last_rows = [each.last_row for each in self._episodes]
        numbers = pa.array([row and row.number for row in last_rows], pa.int64())
        self._numbers, self._has_number = np.asarray(numbers.fill_null(0)), np.asarray(numbers.is_valid())
        places = [(each.last_row.source, each.folder) if each.last_row else None for each in self._episodes]
        codes = {place: code for code, place in enumerate(dict.fromkeys(places))}
        self._places, self._place_codes = list(codes), np.array([codes[place] for place in places])

    def _find(self, ids: pa.Array) -> Array:
        if not len(self._ids):
            return np.full(len(ids), -1)
        return np.asarray(pc.index_in(hash_ids(ids), self._ids).fill_null(-1))

    def next_t(self, ids: pa.Array, numbers: Array, numbering: str | None) -> Array:
        """Where each episode goes on, given its first new row's number.

        Rows that may belong among the converted ones count from 0, and the commit places them.
        """
        episodes = self._find(ids)
        next_t = self._next_t[episodes]
        if numbering not in ("order", "time"):
            return np.asarray(next_t if numbering else np.where(self._ended[episodes], 0, next_t))
        # A sequence number below the count of earlier steps must be one of theirs.
        is_low = (numbers >= 0) & (numbers < next_t) & (numbering == "order")
        is_late = np.where(self._has_number[episodes], numbers <= self._numbers[episodes], is_low)
        return np.asarray(np.where(is_late | self._ended[episodes], 0, next_t))

    def latest(self, ids: pa.Array, numbers: Array) -> Array:
        """Each number, or that of its episode's last converted row if that is greater."""
        episodes = self._find(ids)
        return np.where(self._has_number[episodes], np.maximum(numbers, self._numbers[episodes]), numbers)

    def jumps_to(self, ids: pa.Array, numbers: Array) -> Array:
        """Whether each sequence number leaves some out after its episode's last converted one."""
        episodes = self._find(ids)
        return np.asarray(self._has_number[episodes] & (numbers - 1 > self._numbers[episodes]))

    def too_late(self, steps: TypedSteps) -> dict[int, str]:
        """The rows in files before that of their episode's last converted row, each with that file."""
        found: dict[int, str] = {}
        pairs = self._place_codes[self._find(steps.keys["id"])] * len(self._files) + steps["table"]
        for pair in np.unique(pairs).tolist() if len(self._ids) else ():
            place, file = self._places[pair // len(self._files)], self._files[pair % len(self._files)]
            if place is None:
                continue
            later, folder = place
            # Rotation renames a log's files, so only other logs are compared.
            if Location(file).is_within(Location(folder)) and path_order(log_name(file)) < path_order(
                log_name(later)
            ):
                found |= dict.fromkeys(np.flatnonzero(pairs == pair).tolist(), later)
        return found


@dataclass(frozen=True)
class Rules:
    """How rows become episodes.

    Args:
        split: What tells episodes apart: `ids`, `numbers` (that a container gives them), `marks` (flags, and
            step numbers or counters that change), `breaks` (a `new_obs` that is not the next `obs`) or
            `rows` (each is an episode).
        steps: `t` if the step column gives `t`, counting from `first_step`; `order` if it only orders the
            rows; `time` if the timestamps do; None if nothing does.
        closes: Whether an episode's last row ends it even without a flag.
        flags: The table's roles, for what its end flags mean.
        is_interleaved: Whether the rows' labels are sub-environments, each with episodes of its own.
        derives_new_obs: Whether a missing `new_obs` is the next step's `obs`.
        qualifies_ids: Whether the table's ids hold within their file only.
        earlier: The episodes that earlier runs began, by the hash of their id.
        resumes: Whether later runs may go on with the open episodes.
        defers: Whether a contradiction only sets its file aside, so that a conversion can do the others.
        converted: How many of a grown table's rows are converted. Without ids, the last of them is read
            again to tell whether its episode goes on, which began at `episode_row`.
    """

    split: str
    steps: str | None = None
    first_step: int = 0
    closes: bool = False
    derives_new_obs: bool = False
    qualifies_ids: bool = False
    earlier: Mapping[int, Earlier] = field(default_factory=dict)
    resumes: bool = False
    defers: bool = False
    converted: int = 0
    episode_row: int | None = None
    flags: Roles = field(default_factory=lambda: find_roles((), {}))
    is_interleaved: bool = False
    done_means: str | None = None
    time_limit: int | None = None


def split_of(roles: Roles) -> str:
    if "eps_id" in roles:
        return "ids"
    if NUMBER in roles:
        return "numbers"
    if roles.has_ends or roles.has_steps or "episode_starts" in roles or "episode_counter" in roles:
        return "marks"
    return "breaks" if "new_obs" in roles and "obs" in roles else "rows"


def same_ids(ids: pa.Array) -> Array:
    """For each row but the first, whether it has the id of the row before."""
    return mask_of(pc.equal(ids[1:], ids[:-1]))


def marked_starts(endings: Array, steps: Array | None, firsts: Array) -> Array:
    """For each row but the first, whether it starts an episode."""
    marked = has_ended(endings[:-1]) | firsts[1:]
    return np.asarray(marked if steps is None else marked | (steps[1:] <= steps[:-1]))


def starts_at_limit(starts: Array, limit: int, first_t: int = 0) -> Array:
    """The rows that start an episode, if those that `starts` marks are cut every `limit` steps."""
    rows = np.arange(len(starts))
    began = np.maximum.accumulate(np.where(starts & (rows > 0), rows, -first_t))
    return np.asarray(starts | ((rows - began) % limit == 0))


def broken_starts(values: pa.RecordBatch, lost: Array, space: Space) -> Array:
    differs = ~same_bytes(values["new_obs"][:-1], values["obs"][1:], space)
    unknown = (lost[:-1] & ~is_known(values["new_obs"][:-1])) | ~is_known(values["obs"][1:])
    return np.asarray(differs & ~unknown)


def _are_times(numbers: Array) -> Array:
    """Times since 1970 are expected to jump: seconds or milliseconds of 2001 to 2096, or any finer unit."""
    in_seconds = np.where(numbers < 10**12, numbers, numbers // 1000)
    return np.asarray((numbers >= 10**14) | ((in_seconds >= 10**9) & (in_seconds < 4 * 10**9)))


class Assembler:
    """Assembles ordered steps into episodes.

    It holds back one row, since only the next tells whether that is its episode's last.

    Attributes:
        places: Where the rows of the batch that was yielded last are in their tables.
        episode_row: The row at which the latest episode began.
    """

    def __init__(
        self,
        layout: TableLayout,
        rules: Rules,
        origins: Sequence[Origin],
        reject: Reject,
        notes: Notes,
        folders: Sequence[Mapping[str, Any]] = (),
    ):
        names = dict.fromkeys(name for values in folders for name in values)
        self._folders = {name: pa.array([values.get(name) for values in folders]) for name in names}
        self._layout, self._rules, self._origins = layout, rules, origins
        self._reject, self._notes = reject, notes
        self._earlier = Continuation(rules.earlier, [origin.name for origin in origins])
        self._held: TypedSteps | None = None
        self._held_t = self.episode_row = 0
        self._timeouts = Timeouts(rules.flags, rules.time_limit, rules.done_means)
        self.places = Places(np.zeros(0, np.int64))
        self._copies = pa.RecordBatch.from_pylist([], KEY_SCHEMA)  # Dropped, and from another table.

    def episodes(self, batches: Iterable[TypedSteps]) -> Iterator[Episodes]:
        # One batch behind, so that a small table gives one batch with no episode cut.
        waiting = None
        for steps in filter(len, batches):
            if waiting is not None:
                yield from self._add(waiting, is_last=False)
            waiting = steps
        if waiting is not None:
            yield from self._add(waiting, is_last=True)
        for warning in self._timeouts.warnings():
            self._notes.warn(warning)

    def _add(self, steps: TypedSteps, is_last: bool) -> Iterator[Episodes]:
        rules, carried = self._rules, self._held is not None
        steps = steps if self._held is None else TypedSteps.concat([self._held, steps])
        if not carried and rules.episode_row is not None and steps["row"][0] < rules.converted:
            carried, self.episode_row = True, rules.episode_row
            self._held_t = steps["row"][0] - rules.episode_row
        if rules.split == "ids":
            steps = steps if rules.steps else self._without_late_rows(steps)
            if not len(steps):
                return
            steps = self._without_contradictions(steps)
        starts = self._starts(steps, self._held_t if carried else 0)
        firsts, episode = np.flatnonzero(starts), np.cumsum(starts) - 1
        first_rows = steps["row"][firsts]
        if carried:
            first_rows[0] = self.episode_row
        ids = self._ids(steps, firsts, first_rows)
        next_t, kept = self._earlier.next_t(ids, steps["step"][firsts], rules.steps)[episode], ~steps["lost"]
        t = self._number(steps, ids, firsts, episode, next_t, carried)
        follows = np.append(~starts[1:] & (t[1:] == t[:-1] + 1), False)
        lasts = np.append(starts[1:], True)
        endings = self._timeouts.explained(steps, t, np.append(starts[1:], is_last), is_last)
        if rules.steps == "t":
            lasts &= t >= next_t  # A row that fills a gap is not its episode's last.
        endings[endings == UNSAID] = np.where(lasts[endings == UNSAID], Ending.UNKNOWN, Ending.OPEN)
        # Without ids, an episode is over once the next has begun.
        over = np.append(starts[1:] & (rules.split not in ("ids", "numbers")), False)
        if rules.is_interleaved:
            over[:-1] &= same_ids(steps.keys["id"])
        over = (lasts if rules.closes else over) & (endings == Ending.OPEN)
        if rules.converted:  # The commit gives the last converted row an end that only now shows.
            is_new = steps["reach"] >= rules.converted
            kept &= is_new | (over & np.append(is_new[1:], False) & (not rules.closes))
        endings[over] = unflagged_end(rules.flags)
        self.episode_row = int(first_rows[-1])
        if rules.resumes and rules.steps != "t":
            lasts[-1] &= is_last
            self._note_last_rows(steps, np.flatnonzero(lasts & (endings == Ending.OPEN)), t)
        if not is_last:
            self._held = steps.take(np.array([len(steps) - 1]))
            self._held_t, kept[-1] = int(t[-1]), False
        rows = np.flatnonzero(kept)
        if len(rows):
            values = self._values(steps, follows)
            values = values[: len(rows)] if rows[-1] == len(rows) - 1 else values.take(rows)
            pieces = np.flatnonzero(np.append(True, ~follows[rows[:-1]] | (np.diff(rows) > 1)))
            offsets, heads = np.append(pieces, len(rows)), rows[pieces]
            tails = rows[offsets[1:] - 1]
            batch = Episodes(
                self._layout.spec, ids.take(episode[heads]), t[heads], offsets, endings[tails], values
            )
            tables, units = steps["table"][rows], [origin.unit for origin in self._origins]
            self.places = Places(tables, steps["line"][rows], units, self._copies_of(steps.keys, rows))
            yield with_folder_columns(
                batch, {name: each.take(tables) for name, each in self._folders.items()}
            )

    def _copies_of(self, keys: pa.RecordBatch, rows: Array) -> Array | None:
        """As `Places.copies`. Those of the row that is held back stay for the next batch."""
        if not len(self._copies):
            return None
        ours, theirs = (
            combined(hash_ids(each["id"]), each["step"].to_numpy())
            for each in (keys.take(rows), self._copies)
        )
        found = np.asarray(pc.index_in(theirs, pa.array(ours)).fill_null(-1))
        pairs = np.stack([found, self._copies["table"].to_numpy()], axis=1)[found >= 0]
        self._copies = self._copies.filter(found < 0)
        return pairs

    def _starts(self, steps: TypedSteps, first_t: int) -> Array:
        """Whether each row starts an episode. The first counts as a start."""
        rules, space, labels = self._rules, self._layout.spec.observation, steps.keys["id"]
        starts = np.ones(len(steps), bool)
        if rules.split == "rows":
            return starts
        starts[1:] = False if labels.null_count else ~same_ids(labels)
        if rules.split == "breaks":
            starts[1:] |= broken_starts(steps.values, steps["lost"], space)
        elif rules.split == "marks":
            starts[1:] |= marked_starts(
                steps["ending"], steps["step"] if rules.steps else None, steps["first"]
            )
            if rules.time_limit and rules.flags.hides_timeouts and not rules.steps:
                cut = starts_at_limit(starts, rules.time_limit, first_t)
                before = np.flatnonzero(cut & ~starts) - 1
                new_obs, obs = steps.values["new_obs"].take(before), steps.values["obs"].take(before + 1)
                if not (len(before) and same_bytes(new_obs, obs, space).all()):  # Or the limit is wrong.
                    return cut
        return starts

    def _ids(self, steps: TypedSteps, firsts: Array, first_rows: Array) -> pa.Array:
        named = self._rules.split in ("ids", "numbers")
        ids = steps.keys["id"].take(firsts) if named else pa.array(first_rows).cast(pa.string())
        if self._rules.split == "ids" and not self._rules.qualifies_ids:
            return ids
        return pc.binary_join_element_wise(self._origins[0].fingerprint[:16], ids, "-")

    def _note_last_rows(self, steps: TypedSteps, rows: Array, t: Array) -> None:
        keys = steps.keys.take(rows)
        numbers = self._earlier.latest(keys["id"], steps["step"][rows]).tolist()
        columns = keys.select(["id", "table", "lost"]).to_pydict().values()
        for eps_id, table, lost, number, last_t in zip(*columns, numbers, t[rows].tolist(), strict=True):
            self._notes.last_rows[eps_id] = LastRow(
                self._origins[table].name, number if self._rules.steps else None, last_t + 1 if lost else None
            )

    def _refuse(self, steps: TypedSteps, row: int, fault: str, remedy: str | None = None) -> None:
        key = steps.keys.slice(row, 1).to_pylist()[0]
        remedy = remedy or _reuse_remedy(self._rules)
        origin = self._origins[key["table"]]
        error = DataError(f"episode {key['id']} {fault}", remedy, place=origin.place(key["line"]))
        if self._rules.defers and not key["lost"]:
            self._notes.unread.setdefault(origin.name, str(skippable(error)))
        elif not key["lost"]:
            self._reject(error)

    def _without_late_rows(self, steps: TypedSteps) -> TypedSteps:
        late = self._earlier.too_late(steps)
        for row, later in sorted(late.items()):
            fault = f"has no step numbers or times, and its rows in the later file {later} are converted"
            self._refuse(
                steps,
                row,
                fault,
                f"{_START_AGAIN}. If these rows do follow those, give their file a later name.",
            )
        return steps.take(np.delete(np.arange(len(steps)), list(late))) if late else steps

    def _without_contradictions(self, steps: TypedSteps) -> TypedSteps:
        """Drop the steps that come again, and refuse those that differ then, or that follow an end."""
        goes_on = np.append(False, same_ids(steps.keys["id"]))
        again = goes_on & np.append(False, np.diff(steps["step"]) == 0) & bool(self._rules.steps)
        if again.any():
            steps = self._without_repeats(steps, np.cumsum(~goes_on), again)
            goes_on = np.append(False, same_ids(steps.keys["id"]))
        ended = has_ended(steps["ending"])
        ends_before = np.cumsum(ended) - ended
        late = ends_before > ends_before[~goes_on][np.cumsum(~goes_on) - 1]
        for row in np.flatnonzero(late).tolist():
            self._refuse(steps, row, "goes on after its end")
        return steps.take(np.flatnonzero(~late)) if late.any() else steps

    def _without_repeats(self, steps: TypedSteps, episode: Array, again: Array) -> TypedSteps:
        """`again` marks the rows with the step of the row before. Of each step, the first sound row stays."""
        lost, step, endings = steps["lost"], np.cumsum(~again) - 1, steps["ending"].copy()
        firsts = np.lexsort((lost, step))[~again][step]
        digests, again = step_digests(steps.values, self._layout.spec), firsts != np.arange(len(steps))
        ended = has_ended(endings)
        differs = again & ~lost & (digests != digests[firsts])
        if self._rules.steps == "time":
            # Where two steps have one time, times tell no step from another.
            again &= ~np.isin(episode, episode[differs | (again & (lost | (endings != endings[firsts])))])
        differs = again & (differs | (ended & ended[firsts] & (endings != endings[firsts])))
        for row in np.flatnonzero(differs).tolist():
            self._refuse(steps, row, f"repeats step {steps['step'][row]} with other values")
        copies = again & ~differs & ~lost
        endings[firsts[copies & ended]] = endings[copies & ended]
        others = steps.keys.filter(copies & (steps["table"] != steps["table"][firsts]))
        self._copies = pa.concat_batches([self._copies, others])
        self._notes.counts["repeats_dropped"] += int(copies.sum())
        return steps.with_key("ending", endings).take(np.flatnonzero(~again))

    def _number(
        self, steps: TypedSteps, ids: pa.Array, firsts: Array, episode: Array, next_t: Array, carried: bool
    ) -> Array:
        """Each row's `t`. Only gaps that these rows open get a warning."""
        numbers, new = steps["step"], slice(int(carried), None)
        jumps = np.append(False, np.diff(numbers) > 1)
        if self._rules.steps == "t":
            t = numbers - self._rules.first_step
            jumps[firsts[new]] = True
            if (jumps & (t > next_t)).any():
                self._notes.warn(_gaps_warning())
            return t
        jumps[firsts[new]] = self._earlier.jumps_to(ids, numbers[firsts])[new]
        if self._rules.steps == "order" and not _are_times(numbers[jumps]).all():
            self._notes.warn(_jumps_warning())
        bases = next_t[firsts]
        if carried:
            bases[0] = self._held_t
        return np.asarray(np.arange(len(steps)) + (bases - firsts)[episode])

    def _values(self, steps: TypedSteps, follows: Array) -> pa.RecordBatch:
        values, rules = steps.values, self._rules
        if rules.derives_new_obs:
            given = is_known(values["new_obs"])
            source, rows = values["obs"], np.arange(1, len(steps) + 1)
            if given.any():
                source = pa.concat_arrays([source, values["new_obs"]])
                rows[given] += len(steps) - 1
            new_obs = source.take(pa.array(rows, mask=~(follows | given)))
            values = values.set_column(values.schema.get_field_index("new_obs"), "new_obs", new_obs)
        if rules.steps == "order" or rules.first_step:
            name = "sequence_number" if rules.steps == "order" else STEP_FROM_1
            values = values.append_column(name, steps.keys["step"])
        return values


def _reuse_remedy(rules: Rules) -> str:
    column = rules.flags.columns.get("eps_id", ("COLUMN",))[0]
    by_file = f"If each file numbers its own episodes, add {option('id_scope', 'file')}. "
    return by_file * (not rules.qualifies_ids) + (
        f"If the numbers start again within a file, add {mapped('episode_counter', column)}. If another "
        f"column tells the episodes apart, add {mapped('eps_id', 'OTHER,' + column)}. Otherwise correct the "
        "row."
    )


def _gaps_warning() -> str:
    return (
        "Some episodes lack steps or their beginning, and t shows the gaps. If the step column only gives "
        f"the order, add {mapped('sequence_number')}."
    )


def _jumps_warning() -> str:
    return (
        "Sequence numbers jump within some episodes. t counts the rows that are there, and the numbers are "
        f"kept in sequence_number. If a jump means lost steps, add {mapped('t')}."
    )


def rules_of(tables: Sequence[Roles], numbering: Rules, options: ReadOptions, by_time: bool = False) -> Rules:
    roles, split = tables[0], split_of(tables[0])
    if "t" not in roles:
        numbering = Rules("", "order" if roles.has_steps else "time" if by_time else None)
    has_ends = any(table.has_ends for table in tables)
    return replace(
        numbering,
        split=split,
        closes=not has_ends and (split != "ids" or options.done_means is not None),
        derives_new_obs=any("obs" in table and "new_obs" not in table for table in tables),
        qualifies_ids=options.id_scope == "file",
        flags=next((table for table in tables if table.has_ends), roles),
        done_means=options.done_means,
        time_limit=options.time_limit,
    )


def remark_on(tables: Sequence[Roles], options: ReadOptions, notes: Notes) -> None:
    for roles in tables:
        for remark in roles.remarks:
            notes.warn(remark)
        if (split := split_of(roles)) in _inference_warnings():
            notes.warn(_inference_warnings()[split])
        if "obs" not in roles:
            notes.warn(
                "No column has a usual name for obs, so it is 0. To name some, add "
                f"{mapped('obs', 'COLUMNS')}."
                + " An evaluation can then check the probabilities state by state."
                * ("action_prob" in roles)
            )
    named = [roles for roles in tables if "eps_id" in roles]
    if named and options.done_means is None and not any(roles.has_ends for roles in named):
        notes.warn(
            "No column says where episodes end, so they stay open for later files to continue. To end each "
            f"at its last row, add {option('done_means', 'terminated')} or "
            f"{option('done_means', 'truncated')}."
        )


def _inference_warnings() -> dict[str, str]:
    return {
        "breaks": (
            "With no episode id, step or end flag, an episode is taken to end where new_obs differs from the "
            f"next row's obs. If a column tells, name it with {mapped('eps_id')} or {mapped('dones')}."
        ),
        "rows": (
            "With no episode id, step, end flag or next observation, each row is read as a one-step "
            "episode, as in a bandit log. If a column tells episodes apart, name it with "
            f"{mapped('eps_id')}, {mapped('dones')} or {mapped('new_obs')}."
        ),
    }
