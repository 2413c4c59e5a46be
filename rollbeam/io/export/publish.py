"""Publishing an export once: claim the destination, move the files, clear the staging folder.

The claim is created only if absent, so one of several runs wins. It lists the staged files, so any later run
can finish the moves. The last file to move shows that the snapshot is whole.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, dataclass

from rollbeam.errors import DataError, StorageError, UsageError, describe
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.log import STAGING
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.writer import ExportOptions, StagedFile

METADATA = "_export.json"


@dataclass(frozen=True)
class Built:
    """An export's staged files, in the order to publish them. `request` digests what was asked for."""

    attempt: str
    request: str
    files: list[StagedFile]
    summary: Json


class ExportTarget:
    def __init__(self, options: ExportOptions) -> None:
        self.destination, self._is_one_file = options.destination, options.is_one_file
        if self._is_one_file:
            self.folder = self.destination.parent
            self.staging = self.folder / f".{self.destination.name}.staging"
        else:
            self.folder, self.staging = self.destination, self.destination / STAGING
        self._last = self.destination if self._is_one_file else self.destination / METADATA
        self._claim = self.staging / "claim.json"
        self._was_there = os.path.isdir(self.destination.url)  # A user's empty folder is not ours to remove.

    def prepare(self, request: str | None = None) -> Json | None:
        """Make sure that the destination is free and can be written.

        An interrupted export is finished first. If that was this same `request`, its summary is returned.
        """
        try:
            if (earlier := self._claimed()) is not None:
                with contextlib.suppress(FileNotFoundError):  # Someone removed its files, so it is void.
                    self._move(earlier)
                landed = self._holds(earlier)
                self.clear()
                if landed and earlier.request == request:
                    note = "An earlier run of this command had built the export. It is now published."
                    return earlier.summary | {"warnings": [*earlier.summary["warnings"], note]}
                if landed:
                    raise self._taken("now holds an export that another run had built")
            self.refuse_if_taken()
        except StorageError as error:
            raise UsageError(error) from error
        try:
            open_destination(self.staging / "probe")
        except UsageError as error:
            raise UsageError(error.cause, error.remedy, place=self.destination) from error
        return None

    def refuse_if_taken(self) -> None:
        names = [name for name in self.destination.children() if name != STAGING and name[0] != "."]
        if names or (self._is_one_file and self._was_there) or self.destination.size() is not None:
            raise self._taken("already exists")

    @property
    def is_whole(self) -> bool:
        return self._last.size() is not None

    @property
    def is_claimed(self) -> bool:
        return self._claim.size() is not None

    def publish(self, built: Built) -> None:
        """Safe to call again, and beside other runs. Raises UsageError if one of those won."""
        if self._claimed() is None and not self.is_whole:
            self.refuse_if_taken()
            self._claim.create(json.dumps(asdict(built)).encode())
        moved = False
        if (holder := self._claimed()) is not None:
            try:
                moved = self._move(holder) and holder.attempt == built.attempt
            except FileNotFoundError as error:
                raise StorageError(
                    "files vanished before they were published", "Run the export again.", place=self.staging
                ) from error
        if not (moved or self._holds(built)):
            raise self._taken("was written by another run in the meantime")

    def publish_and_clear(self, built: Built) -> Json:
        """Publish, remove the staging folder, and return the export's summary. Safe to call again."""
        try:
            self.publish(built)
        except UsageError:
            if self.is_whole:  # Another run won.
                self.clear()
            raise
        self.clear()
        return dict(built.summary)

    def clear(self, part: str | None = None) -> None:
        """Remove one folder in staging or, once no run can publish any more, all of it."""
        folder = self.staging / part if part else self.staging
        # The claim goes last: while it is there, the next run knows that the rest is waste.
        for entry in sorted(folder.files(), key=lambda entry: entry.location == self._claim):
            entry.location.delete()
        if folder.is_local:
            emptied = [path for path, _, _ in os.walk(folder.url, topdown=False)]
            made_here = [] if self._is_one_file or self._was_there else [self.folder.url]
            for path in [*emptied, self.staging.url, *made_here]:
                with contextlib.suppress(OSError):  # In use, or the snapshot itself.
                    os.rmdir(path)

    def _taken(self, state: str) -> UsageError:
        return UsageError(
            f"{self.destination} {state}, and an export is never added to or replaced",
            "Choose another destination.",
        )

    def _claimed(self) -> Built | None:
        try:
            fields = json.loads(self._claim.read_bytes())
            built = Built(**fields | {"files": [StagedFile(*file) for file in fields["files"]]})
            for name in (built.attempt, *(f"{file.attempt}/{file.name}" for file in built.files)):
                if ".." in name.split("/"):
                    raise ValueError(f"{name!r} leads outside the export")
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DataError(
                f"damaged ({describe(error)})", "Choose another destination.", place=self._claim
            ) from error
        return built

    def _holds(self, built: Built) -> bool:
        if self._last.size() != built.files[-1].bytes:
            return False
        checksum = hashlib.sha256()
        with self._last.open() as file:
            while chunk := file.read(8 << 20):
                checksum.update(chunk)
        return checksum.hexdigest() == built.files[-1].sha256

    def _move(self, built: Built) -> bool:
        """False if a whole snapshot was there already."""
        if self.is_whole:
            return False
        if self.staging.is_local and not self._is_one_file:
            with contextlib.suppress(OSError):  # The moves below then do it, or say why not.
                self._rename_folders(built)
        for file in built.files:
            target = self.folder / file.name
            # In the order in which a file travels, so that one that another run is moving is not missed.
            for attempt in dict.fromkeys([file.attempt or built.attempt, built.attempt]):
                with contextlib.suppress(FileNotFoundError):
                    (self.staging / attempt / file.name).move_to(target)
                    break
            else:
                if target.size() != file.bytes:
                    raise FileNotFoundError(target.url)
        return True

    def _rename_folders(self, built: Built) -> None:
        """Collect the shards' files, so that each folder of the export appears at once."""
        collected = self.staging / built.attempt
        nested = [file for file in built.files if "/" in file.name]
        for file in nested:
            staged, target = (
                (self.staging / (file.attempt or built.attempt) / file.name).url,
                (collected / file.name).url,
            )
            if os.path.exists(staged):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.replace(staged, target)
        for folder in dict.fromkeys(file.name.partition("/")[0] for file in nested):
            os.rename((collected / folder).url, (self.folder / folder).url)
