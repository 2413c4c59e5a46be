"""The `npz` format."""

import functools
from collections.abc import Iterator

from rollbeam.episodes.batch import Episodes, build_episodes
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats import flat
from rollbeam.io.formats.contract import Notes, Part, Source, Survey, Task, located
from rollbeam.io.formats.flat_format import FlatFormat, FlatSurvey
from rollbeam.io.formats.names import some
from rollbeam.io.formats.npz.archive import NpzArray, fingerprint, open_archive
from rollbeam.io.formats.npz.frames import Frames
from rollbeam.io.formats.npz.layouts import NpzLayout, ReadRows, layout_of
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.storage import Entry, Location

_EVALUATIONS = {"timesteps", "results", "ep_lengths"}


class Npz(FlatFormat):
    """The reader of npz archives.

    A part is one archive. Its detail is the source's root, and whether there is no other archive.
    """

    suffixes = (".npz",)

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._files_below = functools.lru_cache(maxsize=1)(_files_below)

    def holds_episodes(self, location: Location) -> bool:
        with open_archive(location) as members:
            return layout_of(members) is not None

    def parts(self, source: Source) -> list[Part]:
        files = self.files(source)
        return [Part((entry,), (source.root, len(files) == 1)) for entry in files]

    def survey(self, part: Part) -> Survey:
        notes, (_, alone) = Notes(), part.detail
        with located(part.location), open_archive(part.location) as members:
            if members.keys() >= _EVALUATIONS and not alone:
                notes.warn(f"{part.location} holds evaluation scores, not episodes, and was passed over.")
                return Survey(part, fingerprint(members), FlatSurvey([], notes))
            layout = _layout(members)
            checked = fingerprint(members)
            for doubt in layout.doubts():
                notes.warn(f"{part.location}: {doubt}")
            for member in layout.left_out:
                why = (
                    "a pickle, which is never loaded" if member.dtype.hasobject else "not a column of numbers"
                )
                notes.warn(f"The npz array {member.name} was left out: it is {why}.")
            if not layout.rows:
                notes.warn(f"{part.location} has no rows.")
            stretches = [flat.FlatRange(0, layout.rows)]
            if all(member.can_seek for member in layout.per_step):
                rows = flat.rows_in(self._reader(part, layout, notes)[1], flat.TASK_BYTES)
                stretches = [pieces.stretch for pieces in flat.windows(stretches[0], rows, layout.find_ends)]
            return Survey(part, checked, FlatSurvey(stretches, notes))

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        survey, stretch = task.detail
        location = survey.part.location
        with located(location), open_archive(location) as members:
            layout = _layout(members)
            read_obs, row_bytes = self._reader(survey.part, layout, notes)
            for pieces in flat.windows(stretch, flat.rows_in(row_bytes), layout.find_ends):
                try:
                    batches = [_batch(survey, layout, pieces, read_obs)]
                except DataError:  # Again by episode, so that a bad image costs no more than its own.
                    batches = list(self._by_episode(survey, layout, pieces, read_obs, notes))
                yield from batches

    def _by_episode(
        self, survey: Survey, layout: NpzLayout, pieces: flat.FlatPieces, read_obs: ReadRows, notes: Notes
    ) -> Iterator[Episodes]:
        start, columns = pieces.stretch.start, (pieces.numbers, pieces.first_t, pieces.lengths)
        for number, t, length in zip(*(each.tolist() for each in columns), strict=True):
            [piece] = flat.windows(flat.FlatRange(start, start + length, number, t), length, layout.find_ends)
            start += length
            try:
                with located(f"{survey.part.location}, episode {number}"):
                    yield _batch(survey, layout, piece, read_obs)
            except DataError as error:
                self.reject(error, notes)

    def _reader(self, part: Part, layout: NpzLayout, notes: Notes) -> tuple[ReadRows, int]:
        """How to read observations, and the size of a whole row."""
        row_bytes = sum(member.row_bytes for member in layout.per_step)
        read = functools.partial(layout.values, layout.obs)
        if layout.obs.dtype.kind not in "US" or layout.obs.shape or not layout.rows:
            return read, row_bytes
        root = part.detail[0]
        files = {} if root == part.location else self._files_below(part.location.parent)
        frames = Frames(files, read(0, 1), notes)
        return (lambda start, stop: frames.read(read(start, stop), start)), row_bytes + frames.row_bytes


def _files_below(folder: Location) -> dict[str, Entry]:
    return {entry.location.url[len(folder.url) :].lstrip("/"): entry for entry in folder.files()}


def _layout(members: dict[str, NpzArray]) -> NpzLayout:
    if kind := layout_of(members):
        return kind(members)
    if members.keys() >= _EVALUATIONS:
        raise DataError(
            "these are Stable-Baselines3's evaluation scores, which hold no steps",
            "Record episodes with `rollbeam record` instead.",
        )
    raise DataError(
        f"the arrays ({some(list(members), 8)}) are neither Stable Baselines' (obs, actions, "
        "episode_starts) nor imitation's (obs, acts, indices)",
        "Save them under those names.",
    )


def _batch(survey: Survey, layout: NpzLayout, pieces: flat.FlatPieces, read_obs: ReadRows) -> Episodes:
    start, stop = pieces.stretch.start, pieces.stretch.stop
    obs, new_obs, unknown = layout.observations(pieces, read_obs)
    rewards: Array | None = None
    if layout.rewards:
        rewards = flat.as_numbers(layout.rewards.read(start, stop), layout.rewards.name)
    extras = {member.name: member.read(start, stop) for member in layout.extras}
    if "action_logp" in extras:
        extras["action_logp"] = flat.as_numbers(extras["action_logp"], "action_logp")
    return build_episodes(
        ids=survey.ids(pieces.numbers),
        first_t=pieces.first_t,
        lengths=pieces.lengths,
        endings=pieces.endings,
        obs=obs,
        actions=layout.values(layout.actions, start, stop),
        rewards=rewards,
        new_obs=new_obs,
        missing={"new_obs": unknown},
        extras=extras,
    )
