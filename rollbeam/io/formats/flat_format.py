"""A format whose every file is a part, and is read in stretches of rows."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Format, History, Notes, Source, Survey, Task
from rollbeam.io.formats.flat import FlatRange
from rollbeam.io.storage import Entry, Location

_NOT_DATA = (".md", ".txt", ".rst", ".yaml", ".yml", ".py")
_FILES_TRIED = 3


class FlatSurvey(NamedTuple):
    """The survey of a flat file: a range of rows for each task, and notes on the file."""

    stretches: list[FlatRange]
    notes: Notes


class FlatFormat(Format):
    """The base class of the formats that keep one array for each column.

    A task's detail is its file's survey and its stretch.
    """

    suffixes: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def holds_episodes(self, location: Location) -> bool:
        """Whether the file has the arrays that the format needs. May raise DataError."""

    def recognises(self, source: Source) -> bool:
        files = source.ending_in(*self.suffixes)
        # If no other format could want the source, this one should say what is wrong with it.
        if files and len(source.ending_in(*self.suffixes, *_NOT_DATA)) == len(source.files):
            return True
        for entry in files[:_FILES_TRIED]:  # Beside tables, they may be a model's weights or its scores.
            with contextlib.suppress(DataError):
                if self.holds_episodes(entry.location):
                    return True
        return False

    def files(self, source: Source) -> list[Entry]:
        """Those with the format's endings, or the one that the user named, whatever its name."""
        named = [entry for entry in source.files if entry.location == source.root]
        return source.ending_in(*self.suffixes) or named

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        for survey in (survey for survey in surveys if not survey.converted):
            outline: FlatSurvey = survey.detail
            notes.merge(outline.notes)
            for stretch in outline.stretches:
                detail = (replace(survey, detail=None), stretch)
                yield Task((survey.part.key,), stretch.stop - stretch.start, detail, named_ids=False)
