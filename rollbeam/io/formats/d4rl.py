"""D4RL's HDF5 files, read and written: one array for each column, with episodes end to end."""

from collections.abc import Iterator

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes, build_episodes
from rollbeam.episodes.columns import encode, same_bytes
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import RESERVED_COLUMNS, Spec
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions, Writer, lacks_value
from rollbeam.io.formats import flat
from rollbeam.io.formats.flat import FlatFormat, FlatSurvey, infos_column
from rollbeam.io.formats.hdf5 import Group, Hdf5Array, Hdf5File, import_h5py, info_columns, open_hdf5, per_row
from rollbeam.io.formats.isolation import isolated
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.sources.contract import (
    Notes,
    Part,
    ReadOptions,
    Source,
    Survey,
    Task,
    content_hash,
    located,
    some,
)
from rollbeam.io.storage.location import Location

_REQUIRED = ("observations", "actions")
_NUMBERS = ("rewards", "terminals", "timeouts")
_STANDARD = (*_REQUIRED, *_NUMBERS, "next_observations")
_LOG_PROBS = "action_log_probs"
_LARGEST_TASK_BYTES = 512 << 20


class D4rlWriter(Writer):
    suffixes = (".hdf5", ".h5")

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._infos = info_columns(self)
        if "action_logp" in self._infos and "action_log_probs" not in self._infos:
            self._infos["action_log_probs"] = self._infos.pop("action_logp")
        self._has_next = True
        self._ended_twice = 0
        self._file = Hdf5File(self.name, output.new_path())

    @classmethod
    def check_installed(cls) -> None:
        import_h5py(cls.name)

    @classmethod
    def check_spec(cls, spec: Spec) -> None:
        for name in ("obs", "actions"):
            if not isinstance(spec.spaces[name], Tensor):
                raise UsageError(
                    f"{name} is {spec.spaces[name]}, but d4rl holds one array of numbers for it",
                    "Export to minari instead, or flatten the space.",
                )

    def write(self, batch: Episodes) -> None:
        endings = np.zeros(batch.num_steps, np.uint8)
        endings[batch.offsets[1:] - 1] = batch.endings
        self._ended_twice += int((batch.endings == Ending.BOTH).sum())
        arrays = {
            "observations": batch.obs,
            "actions": batch.actions,
            "rewards": batch.rewards,
            "terminals": (endings == Ending.TERMINATED) | (endings == Ending.BOTH),
            "timeouts": endings == Ending.TRUNCATED,
        }
        if self._has_next and lacks_value(batch.steps["new_obs"]).any():
            self._has_next = False
            self._file.root.pop("next_observations", None)
            self.warn(
                "Some steps have no next observation, so next_observations is left out. Readers take the "
                "following row in its place, which after an episode's last step belongs to another episode."
            )
        if self._has_next:
            arrays["next_observations"] = batch.new_obs
        if self._infos:
            arrays["infos"] = {name: extra.values(batch) for name, extra in self._infos.items()}
        for name, values in arrays.items():
            self._file.append(self._file.root, name, values)

    def finish(self) -> Json:
        if self._ended_twice:
            self.totals.truncated -= self._ended_twice
            self.warn(
                f"{self._ended_twice:,} of the episodes were both terminated and truncated. They are marked "
                "as terminal only, since d3rlpy refuses a row with both flags."
            )
        self.output.add_data(self._file.finish(), "dataset.hdf5")
        return {}

    def close(self) -> None:
        self._file.close()


class D4rl(FlatFormat):
    suffixes = (".hdf5", ".h5", ".hdf")
    writer = D4rlWriter

    def holds_episodes(self, location: Location) -> bool:
        return set(_REQUIRED) <= set(isolated(location, Notes(), _names, location))

    def parts(self, source: Source) -> list[Part]:
        return [Part((entry,)) for entry in self.files(source)]

    def survey(self, part: Part) -> Survey:
        notes = Notes()
        stretches = list(
            isolated(part.location, notes, _stretches, part.location, self.options, flat.TASK_BYTES)
        )
        return Survey(part, content_hash(part.files), FlatSurvey(stretches, notes))

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        survey, stretch = task.detail
        return isolated(survey.part.location, notes, self._read, survey, stretch)

    def _read(self, survey: Survey, stretch: flat.FlatRange, notes: Notes) -> Iterator[Episodes]:
        location = survey.part.location
        with located(location), open_hdf5(location) as root:
            arrays = _Arrays(root, self.options)
            for pieces in flat.windows(stretch, flat.rows_in(arrays.row_bytes), arrays.find_ends):
                try:
                    with located(f"{location}, rows {pieces.stretch.start} to {pieces.stretch.stop - 1}"):
                        batch = arrays.batch(survey, pieces, notes)
                except DataError as error:
                    self.reject(error, notes)
                else:
                    yield batch


def _names(location: Location, notes: Notes) -> Iterator[str]:
    with open_hdf5(location) as root:
        yield from root.names()


def _stretches(
    location: Location, options: ReadOptions, task_bytes: int, notes: Notes
) -> Iterator[flat.FlatRange]:
    with located(location), open_hdf5(location) as root:
        arrays = _Arrays(root, options)
        if not arrays.rows:
            notes.warn(f"{location} has no rows.")
        if arrays.left_out:
            notes.warn(
                f"Left out, as not one value per row or under a taken name: {', '.join(arrays.left_out)}."
            )
        if "terminals" not in arrays.columns:
            notes.warn(
                "A D4RL file has no terminals, so an episode that terminated runs into the next one. "
                "If the flags are there under another name, rename that array."
            )
        if "timeouts" not in arrays.columns and options.time_limit is None:
            notes.warn(
                "A D4RL file has no timeouts, so episodes that reached the time limit run into the next "
                "one, and why the others ended is unknown. Give the environment's limit with "
                f"{option('time_limit')}."
            )
        for pieces in flat.windows(
            flat.FlatRange(0, arrays.rows), arrays.task_rows(task_bytes), arrays.find_ends
        ):
            single = (pieces.first_t + pieces.lengths == 1) & (pieces.endings != Ending.OPEN)
            if single.any() and not single.all():
                notes.warn(
                    "A D4RL file has end flags on consecutive rows, as AntMaze has near its goal. "
                    "Each flag ends an episode, so there are episodes of one step."
                )
            yield pieces.stretch


class _Arrays:
    """A file's columns, checked against each other."""

    def __init__(self, root: Group, options: ReadOptions) -> None:
        names, self._time_limit = root.names(), options.time_limit
        if absent := [name for name in _REQUIRED if name not in names]:
            raise DataError(
                f"there is no {absent[0]} array, so this is not a D4RL file (it has "
                f"{some(names, 8) or 'nothing'})",
                f"Remove it, or name its format with {option('format')}.",
            )
        self.columns = {name: root.tree(name) for name in _STANDARD if name in names}
        self.rows = self._checked_length()
        self.left_out = [name for name in names if name in RESERVED_COLUMNS and name not in _STANDARD]
        others = {
            name: root.tree(name) for name in names if name not in (*_STANDARD, *self.left_out, "metadata")
        }
        self._extras = per_row(others, (self.rows,), self.left_out) or {}
        infos = self._extras.get("infos")
        log_probs = infos.get(_LOG_PROBS) if isinstance(infos, dict) else None
        if isinstance(log_probs, Hdf5Array) and log_probs.shape in ((), (1,)) and "action_logp" not in others:
            self._extras["action_logp"] = self._extras["infos"].pop(_LOG_PROBS)
        if infos == {} or "infos" not in (options.columns or ["infos"]):
            self._extras.pop("infos", None)
        everything = list(leaves((self.columns, self._extras)))
        self.row_bytes = sum(column.measured_row_bytes() for column in everything)
        check_size(self.row_bytes, MAX_CELL_BYTES, "one row")
        self._chunk_rows = max(everything, key=lambda column: column.row_bytes).chunk_rows

    def task_rows(self, task_bytes: int) -> int:
        """Whole chunks, as tasks that shared one would each decompress it."""
        chunk_rows = min(int(self._chunk_rows), flat.rows_in(self.row_bytes, _LARGEST_TASK_BYTES))
        return chunk_rows * max(1, flat.rows_in(self.row_bytes, task_bytes) // chunk_rows)

    def _checked_length(self) -> int:
        for name, tree in self.columns.items():
            if not list(leaves(tree)) or (name in _NUMBERS and not isinstance(tree, Hdf5Array)):
                raise DataError(f"{name} is a group", "Save it as an array with one value per row.")
        first, *others = leaves(self.columns)
        for column in others:
            if column.rows != first.rows:
                raise DataError(
                    f"{column.path} has {column.rows} rows, but {first.path} has {first.rows}",
                    "Save one value per step in each.",
                )
        return int(first.rows)

    def _flags(self, name: str, stretch: flat.FlatRange) -> Array:
        if name not in self.columns:
            return np.zeros(stretch.stop - stretch.start, bool)
        return flat.as_flags(self.columns[name].read(stretch.start, stretch.stop), name, stretch.start)

    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]:
        terminals = self._flags("terminals", stretch)
        if "timeouts" in self.columns:
            endings = terminals + 2 * self._flags("timeouts", stretch)
        else:  # With one flag only, it may be set at the time limit too.
            endings = terminals * int(Ending.UNKNOWN)
            if self._time_limit is not None:
                rows = np.arange(len(terminals))
                follows_end = np.append(False, terminals[:-1])
                began = np.maximum.accumulate(np.where(follows_end, rows, -stretch.t))
                endings[(rows - began + 1) % self._time_limit == 0] = Ending.TRUNCATED
        ends = np.flatnonzero(endings)
        return ends, endings[ends]

    def batch(self, survey: Survey, pieces: flat.FlatPieces, notes: Notes) -> Episodes:
        start, stop = pieces.stretch.start, pieces.stretch.stop

        def read(tree: Nest, until: int = stop) -> Nest:
            return map_nest(lambda column: column.read(start, until), tree)

        seen = read(self.columns["observations"], min(stop + 1, self.rows))
        following, unknown = flat.next_rows(pieces, self.rows)
        extras = read(self._extras)
        if "infos" in extras:
            extras["infos"] = infos_column(extras["infos"], stop - start)
        if isinstance(extras.get("action_logp"), np.ndarray):
            extras["action_logp"] = flat.as_numbers(extras["action_logp"], "action_logp")
        rewards, stored = (self.columns.get(name) for name in ("rewards", "next_observations"))
        successors = map_nest(lambda values: values[following], seen)
        batch = build_episodes(
            ids=survey.ids(pieces.numbers),
            first_t=pieces.first_t,
            lengths=pieces.lengths,
            endings=pieces.endings,
            obs=map_nest(lambda values: values[: stop - start], seen),
            actions=read(self.columns["actions"]),
            rewards=None if rewards is None else flat.as_numbers(read(rewards), "rewards"),
            new_obs=successors if stored is None else read(stored),
            missing={"new_obs": unknown} if stored is None else None,
            extras=extras,
        )
        if stored is not None:
            space = batch.spec.observation
            agrees = same_bytes(batch.steps["new_obs"], encode(successors, space, stop - start, "obs"), space)
            if not (agrees | unknown).all():
                notes.warn(
                    f"{survey.part.location}: next_observations differs from the following row within an "
                    "episode. Both are kept as logged; an end flag may be missing, or the rows shuffled."
                )
        return batch
