"""D4RL's HDF5 files: one array for each column, with episodes end to end."""

import contextlib
from collections.abc import Iterator

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions, Writer, lacks_value
from rollbeam.io.formats.arrays.reader import Hdf5
from rollbeam.io.formats.hdf5 import Hdf5File, import_h5py, info_columns, open_hdf5
from rollbeam.io.formats.isolation import isolated
from rollbeam.io.sources.contract import (
    Notes,
    Source,
)
from rollbeam.io.storage.location import Location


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


class D4rl(Hdf5):
    """The `d4rl` format, which is read as any other HDF5 file is."""

    writer = D4rlWriter

    def recognises(self, source: Source) -> bool:
        with contextlib.suppress(DataError):
            for entry in source.ending_in(*self.suffixes)[:1]:
                names = set(isolated(entry.location, Notes(), _names, entry.location))
                return names >= {"observations", "actions", "terminals"} and "episode_terminals" not in names
        return False


def _names(location: Location, notes: Notes) -> Iterator[str]:
    with open_hdf5(location) as root:
        yield from root.names()
