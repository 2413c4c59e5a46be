"""The patterns by which a dataset's metadata names its other files."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rollbeam.errors import DataError

MAX_TEMPLATE_LENGTH = 1024
_FIELD = re.compile(r"\{(\w+)(?::(?:0(\d))?d)?\}", re.ASCII)


@dataclass(frozen=True)
class PathTemplate:
    """A relative path with fields such as `{name}` and `{number:03d}`. Nothing else in it is interpreted.

    What it expands to is only ever looked up in a listing, so it cannot lead outside the source.
    """

    text: str

    @classmethod
    def parse(cls, text: str, fields: Collection[str]) -> "PathTemplate":
        if not isinstance(text, str) or len(text) > MAX_TEMPLATE_LENGTH:
            raise DataError(
                f"a path template must be text of at most {MAX_TEMPLATE_LENGTH:,} characters", "Correct it."
            )
        rest = _FIELD.sub(lambda field: "x" if field[1] in fields else "{", text)
        if "{" in rest or "}" in rest:
            raise DataError(
                f"the path template {text!r} has a field that is not understood",
                f"Use only {', '.join(f'{{{name}}}' for name in fields)}, with any width as in :03d.",
            )
        text = text.replace("\\", "/").removeprefix("./")
        if text.startswith("/") or "://" in text or ".." in text.split("/"):
            raise DataError(f"the path template {text!r} leads outside the dataset", "Make it a path inside.")
        return cls(text)

    def expand(self, values: Mapping[str, str | int]) -> str:
        return _FIELD.sub(lambda field: str(values[field[1]]).zfill(int(field[2] or 0)), self.text)

    def numbers_in(self, name: str) -> dict[str, int] | None:
        """The fields' values, if `name` fits with a number in each."""
        pieces = _FIELD.split(self.text)
        # Possessive, so that a template of many fields cannot make the match slow.
        match = re.fullmatch("([0-9]{1,18}+)".join(map(re.escape, pieces[::3])), name)
        return match and dict(zip(pieces[1::3], map(int, match.groups()), strict=True))
