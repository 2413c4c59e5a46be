"""Joining the pieces of each episode, in bounded memory."""

import bisect
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, concat
from rollbeam.errors import DataError, temporary_space

# Room for an Atari episode of a thousand steps.
HELD_BYTES = 64 << 20


class StepSet:
    """A set of steps, as the sorted bounds of its runs: first, next, first, next and so on."""

    def __init__(self) -> None:
        self._bounds = array("q")

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def __contains__(self, t: int) -> bool:
        return self.overlaps(t, t + 1)

    def overlaps(self, first: int, stop: int) -> bool:
        place = bisect.bisect_right(self._bounds, first)
        return place % 2 == 1 or (place < len(self._bounds) and self._bounds[place] < stop)

    def add(self, first: int, stop: int) -> None:
        left, right = bisect.bisect_left(self._bounds, first), bisect.bisect_right(self._bounds, stop)
        self._bounds[left:right] = array("q", [first] * (left % 2 == 0) + [stop] * (right % 2 == 0))

    def cut(self, stop: int) -> None:
        """Remove the steps from `stop` on."""
        place = bisect.bisect_left(self._bounds, stop)
        self._bounds[place:] = array("q", [stop] * (place % 2))

    @property
    def stop(self) -> int:
        """One past the highest step."""
        return self._bounds[-1] if self._bounds else 0

    @property
    def unbroken(self) -> bool:
        """Whether the steps run from 0 without a gap."""
        return len(self) == 1 and self._bounds[0] == 0


@dataclass(eq=False)
class _Chunk:
    """Waiting pieces that arrived together. They are in memory, or at `extent` of the spill file."""

    batch: Episodes | None
    waiting: int
    extent: tuple[int, int] = (0, 0)


class _Piece(NamedTuple):
    first_t: int
    length: int
    nbytes: int
    chunk: _Chunk
    position: int


@dataclass
class _Episode:
    pieces: list[_Piece] = field(default_factory=list)
    steps: int = 0
    length: int | None = None  # Known once the last piece is here.


class Gatherer:
    """Takes pieces in any order and gives each episode out once all of it has come.

    Waiting pieces beyond `held_bytes` go to a temporary file. With `cut`, an episode larger than a batch
    comes out as consecutive pieces; without it, every finished episode is one piece however large.
    `steps_to_come` says how many more steps of the last episode in the latest batch will follow at once.
    A step that comes twice is an error, unless the caller deals with `repeats`.
    """

    def __init__(self, *, cut: bool, held_bytes: int = HELD_BYTES, repeats: bool = False) -> None:
        self._cut, self._limit, self._repeats = cut, held_bytes, repeats
        self._episodes: dict[str, _Episode] = {}
        self._in_memory: set[str] = set()
        self._held = 0
        self._spill: IO[bytes] | None = None
        self._spilled = 0
        self.steps_to_come = self.waiting_steps = 0

    def __len__(self) -> int:
        """The number of unfinished episodes."""
        return len(self._episodes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._cut, self._limit, [batch.to_bytes("lz4") for batch in self.waiting()])

    def waiting(self) -> Iterator[Episodes]:
        """All that is unfinished, a batch at a time, each episode's pieces in order. It is kept."""
        return (self._load(run) for run, _ in self._runs(self._episodes.items(), cut=True))

    def add(self, batch: Episodes) -> Iterator[Episodes]:
        """Yield the episodes that `batch` holds whole or completes."""
        whole = batch.whole
        if not whole.all():
            waiting = (
                batch if not whole.any() and _is_worth_keeping(batch) else batch.take(np.flatnonzero(~whole))
            )
            yield from self._release(self._hold(waiting))
            if self._held > self._limit:
                self._spill_all()
        if len(pieces := np.flatnonzero(whole)):
            run = batch.slice(int(pieces[0]), int(pieces[-1]) + 1)
            is_most = len(run) == len(pieces) and 4 * run.num_steps >= 3 * batch.num_steps
            yield run if is_most else batch.take(pieces)  # A slice keeps all of the batch in memory.

    def drain(self) -> Iterator[Episodes]:
        """Yield and forget all that is unfinished, each episode's pieces together and in order."""
        yield from self._release(list(self._episodes))

    def _hold(self, batch: Episodes) -> list[str]:
        chunk = _Chunk(batch, len(batch))
        self._held += _memory(batch)
        self.waiting_steps += batch.num_steps
        step_bytes = batch.nbytes // batch.num_steps + 1
        touched: dict[str, _Episode] = {}
        columns = batch.ids, batch.first_t.tolist(), batch.lengths.tolist(), batch.endings.tolist()
        for position, (eps_id, first_t, length, ending) in enumerate(zip(*columns, strict=True)):
            episode = touched[eps_id] = self._episodes.get(eps_id) or _Episode()
            episode.pieces.append(_Piece(first_t, length, length * step_bytes, chunk, position))
            episode.steps += length
            if ending != Ending.OPEN:
                episode.length = min(first_t + length, episode.length or first_t + length)
            self._episodes[eps_id] = episode
        self._in_memory.update(touched)
        return [eps_id for eps_id, held in touched.items() if held.length and held.steps >= held.length]

    def _release(self, ids: list[str]) -> Iterator[Episodes]:
        episodes = [(eps_id, self._episodes.pop(eps_id)) for eps_id in ids]
        self._in_memory.difference_update(ids)
        for run, steps_to_come in self._runs(episodes, cut=self._cut):
            batch, self.steps_to_come = self._load(run), steps_to_come
            self._forget(run)
            self.waiting_steps -= batch.num_steps
            yield batch

    def _runs(
        self, episodes: Iterable[tuple[str, _Episode]], *, cut: bool
    ) -> Iterator[tuple[list[_Piece], int]]:
        """The episodes' pieces in order, a batch's worth at a time, with the steps cut off its end."""
        run: list[_Piece] = []
        size = 0
        for eps_id, episode in episodes:
            episode.pieces.sort(key=lambda piece: piece.first_t)
            if not self._repeats:
                _check_order(eps_id, episode)
            too_large = cut and sum(piece.nbytes for piece in episode.pieces) > BATCH_BYTES
            steps_left = episode.steps
            for number, piece in enumerate(episode.pieces):
                if run and size + piece.nbytes > BATCH_BYTES and (too_large or not number):
                    yield run, steps_left if number else 0
                    run, size = [], 0
                run.append(piece)
                size += piece.nbytes
                steps_left -= piece.length
        if run:
            yield run, 0

    def _load(self, run: list[_Piece]) -> Episodes:
        by_chunk: dict[_Chunk, list[int]] = {}
        for place, piece in enumerate(run):
            by_chunk.setdefault(piece.chunk, []).append(place)
        parts = []
        for chunk, places in by_chunk.items():
            batch, positions = self._read(chunk), [run[place].position for place in places]
            one = len(positions) == 1
            parts.append(
                batch.slice(positions[0], positions[0] + 1) if one else batch.take(np.array(positions))
            )
        order = np.argsort([place for places in by_chunk.values() for place in places])
        loaded = concat(parts)
        return (loaded if (np.diff(order) == 1).all() else loaded.take(order)).joined()

    def _read(self, chunk: _Chunk) -> Episodes:
        if chunk.batch is not None:
            return chunk.batch
        assert self._spill is not None
        self._spill.seek(chunk.extent[0])
        return Episodes.from_bytes(self._spill.read(chunk.extent[1]))

    def _forget(self, run: list[_Piece]) -> None:
        for piece in run:
            piece.chunk.waiting -= 1
            if piece.chunk.waiting:
                continue
            if piece.chunk.batch is not None:
                self._held -= _memory(piece.chunk.batch)
                piece.chunk.batch = None
            else:
                self._spilled -= 1
        if self._spill is not None and not self._spilled:
            self._spill.close()
            self._spill = None

    def _spill_all(self) -> None:
        # One record per piece, so that finishing an episode reads back nothing of the others.
        for eps_id in self._in_memory:
            episode = self._episodes[eps_id]
            kept = len(episode.pieces)
            while kept and episode.pieces[kept - 1].chunk.batch is not None:
                kept -= 1
            run = sorted(episode.pieces[kept:], key=lambda piece: piece.first_t)
            episode.pieces[kept:] = [self._write(piece) for piece in self._load(run)]
            self._forget(run)
        self._in_memory.clear()

    def _write(self, piece: Episodes) -> _Piece:
        data = piece.to_bytes("lz4")
        with temporary_space("hold unfinished episodes"):
            self._spill = self._spill or tempfile.TemporaryFile(prefix="rollbeam-")  # noqa: SIM115
            start = self._spill.seek(0, 2)
            self._spill.write(data)
            self._spill.flush()
        self._spilled += 1
        chunk = _Chunk(None, 1, (start, len(data)))
        return _Piece(int(piece.first_t[0]), piece.num_steps, piece.nbytes, chunk, 0)


def _memory(batch: Episodes) -> int:
    """Less than `nbytes` where `obs` and `new_obs` are views of one array."""
    return int(batch.nbytes - max(0, batch.steps.nbytes - batch.steps.get_total_buffer_size()))


def _is_worth_keeping(batch: Episodes) -> bool:
    """A slice keeps its whole parent in memory, so a small one is copied, unless a copy would be larger."""
    return batch.nbytes >= BATCH_BYTES // 2 or _memory(batch) < batch.nbytes * 3 // 4


def _check_order(eps_id: str, episode: _Episode) -> None:
    next_t = 0
    for piece in episode.pieces:
        if piece.first_t < next_t:
            raise DataError(
                f"step {piece.first_t} comes twice",
                "Give each episode its own id.",
                place=f"episode {eps_id}",
            )
        next_t = piece.first_t + piece.length
    if episode.length is not None and next_t > episode.length:
        raise DataError(
            f"it goes on after its end at step {episode.length - 1}",
            "Give each episode its own id.",
            place=f"episode {eps_id}",
        )


def _restore(cut: bool, held_bytes: int, waiting: list[bytes]) -> Gatherer:
    gatherer = Gatherer(cut=cut, held_bytes=held_bytes)
    for data in waiting:
        for _ in gatherer.add(Episodes.from_bytes(data)):
            raise AssertionError("an unfinished episode became whole by being copied")
    return gatherer


def gathered(batches: Iterable[Episodes], *, cut: bool) -> Iterator[Episodes]:
    """`batches` with each episode's pieces together. Unfinished episodes come last."""
    gatherer = Gatherer(cut=cut)
    for batch in batches:
        yield from gatherer.add(batch)
    yield from gatherer.drain()
