"""A format plug-in. Each line of a `.walk` file is an episode: the positions visited on a number line."""

from dataclasses import dataclass

import numpy as np

from rollbeam import Episodes
from rollbeam.formats import DataError, Format, Part, Writer

PIECE_STEPS = 1000


@dataclass(frozen=True)
class WalkOptions:
    origin: int = 0  # The file's number for position 0.


class WalkWriter(Writer):
    Options = WalkOptions
    holds_unknown_rewards = needs_final_observation = True

    def write(self, batch):
        file = self.open("all.walk")
        for piece in batch:
            ends = piece.terminated[0] or piece.truncated[0]
            positions = np.append(piece.obs, piece.new_obs[-1]) if ends else piece.obs
            file.write(" ".join(map(str, positions + self.format_options.origin)).encode())
            file.write(b"\n" if ends else b" ")


class Walks(Format):
    Options = WalkOptions
    writer = WalkWriter

    def recognises(self, source):
        return bool(source.ending_in(".walk"))

    def parts(self, source):
        return [Part((entry,)) for entry in source.ending_in(".walk")]

    def read(self, task, notes):
        for number, line in enumerate(task.part.location.read_bytes().splitlines(), 1):
            try:
                positions = np.array([int(word) for word in line.split()]) - self.format_options.origin
            except ValueError as error:
                place = f"{task.part.location}, line {number}"
                self.reject(DataError(error, "Write whole numbers.", place=place), notes)
                continue
            for first_t in range(0, len(positions) - 1, PIECE_STEPS):
                piece = positions[first_t : first_t + PIECE_STEPS + 1]
                yield Episodes.from_arrays(
                    obs=piece,
                    actions=np.diff(piece),
                    rewards=None,
                    terminated=first_t + len(piece) == len(positions),
                    ids=f"{task.fingerprint[:16]}-{number}",
                    first_t=first_t,
                )
