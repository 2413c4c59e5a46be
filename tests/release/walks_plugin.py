"""A format plug-in. Each line of a `.walk` file is an episode: the positions visited on a number line."""

import numpy as np

from rollbeam import Episodes
from rollbeam.formats import DataError, Format, Part


class Walks(Format):
    def recognises(self, source):
        return bool(source.ending_in(".walk"))

    def parts(self, source):
        return [Part((entry,)) for entry in source.ending_in(".walk")]

    def read(self, task, notes):
        for number, line in enumerate(task.part.location.read_bytes().splitlines(), 1):
            try:
                positions = np.array([int(word) for word in line.split()])
                episode = Episodes.from_arrays(
                    obs=positions,
                    actions=np.diff(positions),
                    rewards=None,
                    terminated=True,
                    ids=f"{task.fingerprint[:16]}-{number}",
                )
            except ValueError as error:
                self.reject(DataError(f"{task.part.location}, line {number}: {error}"), notes)
            else:
                yield episode
