"""The `hdf5`, `npz` and `zarr` formats, which are read as tables. Each file or store is a part."""

import bisect
from typing import ClassVar

from rollbeam.io.formats.arrays import dreamer
from rollbeam.io.formats.arrays.bounds import Hints
from rollbeam.io.formats.arrays.table import ArrayTable
from rollbeam.io.formats.arrays.zarr_stores import GROUP_FILES
from rollbeam.io.formats.tables.reader import Table
from rollbeam.io.sources.contract import Part, Source
from rollbeam.io.steps.names import is_episode_name
from rollbeam.io.storage.location import Entry, Location

_NOT_DATA = (".md", ".txt", ".rst", ".yaml", ".yml", ".py")
_FILES_TRIED = 3


class Arrays(Table):
    """The base class of the containers that keep one array for each column."""

    container: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]

    def recognises(self, source: Source) -> bool:
        files = source.ending_in(*self.suffixes)
        # If no other format could want the source, this one should say what is wrong with it.
        if files and len(source.ending_in(*self.suffixes, *_NOT_DATA)) == len(source.files):
            return True
        return any(map(self.holds_steps, files[:_FILES_TRIED]))  # They may be a model's weights or scores.

    def holds_steps(self, entry: Entry) -> bool:
        return entry.location.name.lower().endswith(self.suffixes) and super().holds_steps(entry)

    def is_log(self, part: Part) -> bool:
        return False

    def waits_for(self, part: Part, earlier: Part) -> bool:
        return False

    def parts(self, source: Source) -> list[Part]:
        """The files with the format's endings, or the one that the user named, whatever its name."""
        files = source.ending_in(*self.suffixes) or [
            each for each in source.files if each.location == source.root
        ]
        return [Part((entry,), len(files)) for entry in files]

    def _open(self, part: Part) -> ArrayTable:
        options, location = self.options, part.location
        name = (location.parent if location.name in GROUP_FILES else location).name
        hints = Hints(
            is_episode_name(name),
            part.detail > 1,
            self.container == "npz",
            False,
            options.time_limit,
            self.format_options,
        )
        images = None if location in self.roots else location.parent
        chain = next(iter(dreamer.chains(part.files)), ())
        table = ArrayTable(location, self.container, hints, images, chain=chain, mapping=options.mapping)
        return table.outlined(options.columns)


class Hdf5(Arrays):
    container, suffixes = "hdf5", (".hdf5", ".h5", ".hdf")


class Npz(Arrays):
    container, suffixes = "npz", (".npz",)
    has_sidecars = True  # Images may lie beside an archive.

    def parts(self, source: Source) -> list[Part]:
        groups = dreamer.grouped([part.files[0] for part in super().parts(source)])
        return [Part(files, len(groups)) for files in groups]


class Zarr(Arrays):
    """A folder's part begins with the file that describes its root group."""

    container, suffixes = "zarr", (".zarr.zip",)

    def recognises(self, source: Source) -> bool:
        return bool(source.ending_in(*self.suffixes)) or bool(self._stores(source))

    def parts(self, source: Source) -> list[Part]:
        files = sorted(source.files, key=lambda entry: entry.location.url)
        urls, found = (
            [entry.location.url for entry in files],
            [(entry,) for entry in source.ending_in(*self.suffixes)],
        )
        stores: list[tuple[Entry, ...]] = []
        for folder, first in self._stores(source).items():
            # "0" follows "/".
            below = files[
                bisect.bisect_left(urls, f"{folder.url}/") : bisect.bisect_left(urls, f"{folder.url}0")
            ]
            stores.append((first, *(entry for entry in below if entry.location != first.location)))
        return [Part(each, len(found) + len(stores)) for each in (*stores, *found)] or super().parts(source)

    def _stores(self, source: Source) -> dict[Location, Entry]:
        """The stores that are folders: those named `*.zarr`, or else the source itself."""
        folders: dict[Location, None] = {}
        for entry in source.files:
            name, found, _ = entry.location.url[len(source.root.url) + 1 :].partition(".zarr/")
            if found:
                folders[source.root / f"{name}.zarr"] = None
        # A chunk is named by numbers alone, so other sources are spared a request.
        if not folders and any(entry.location.name.replace(".", "").isdigit() for entry in source.files):
            folders = {source.root: None} if source.files[0].location != source.root else {}
        return {
            folder: entry for folder in folders for name in GROUP_FILES for entry in (folder / name).files()
        }
