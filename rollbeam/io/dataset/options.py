"""The options for writing rows: limits on files, compression, layout, images and tags."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import pyarrow as pa

from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.errors import UsageError, as_dict, option

CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "none")
LAYOUTS = ("full", "compact")
IMAGES = ("auto", "raw")
DEFAULT_FILE_SIZE = 256 << 20
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Codec:
    name: str
    level: int | None = None

    def __str__(self) -> str:
        return self.name if self.level is None else f"{self.name}:{self.level}"

    @classmethod
    def parse(cls, text: str) -> "Codec":
        name, colon, level = text.strip().lower().partition(":")
        if name not in CODECS:
            raise UsageError(
                "no such codec", f"Choose from {', '.join(CODECS)}.", place=f"compression {text!r}"
            )
        if not colon:
            return cls(name, 1 if name == "zstd" else None)
        if name in ("snappy", "none"):
            raise UsageError(f"{name} has no levels", f"Write just {name}.", place=f"compression {text!r}")
        lowest, highest = pa.Codec.minimum_compression_level(name), pa.Codec.maximum_compression_level(name)
        if not re.fullmatch(r"-?\d{1,9}", level) or not lowest <= int(level) <= highest:
            raise UsageError(
                f"give a whole-number level from {lowest} to {highest}.", place=f"compression {text!r}"
            )
        return cls(name, int(level))


@dataclass(frozen=True)
class WriteOptions:
    max_rows_per_file: int | None = None
    max_file_size: int = DEFAULT_FILE_SIZE
    compress: Mapping[str, Codec] = field(default_factory=dict)
    layout: str = "full"
    tags: Mapping[str, str] = field(default_factory=dict)
    images: str = "auto"

    @property
    def origin(self) -> dict[str, dict[str, str]]:
        """What a commit's origin says of these options."""
        return {"tags": dict(self.tags)} if self.tags else {}

    @property
    def encoding(self) -> dict[str, Any]:
        """The layout, codecs and `images`, as keywords for `create`. The log keeps them with each file."""
        codecs = {"*": "zstd:1"} | {name: str(codec) for name, codec in sorted(self.compress.items())}
        return {"layout": self.layout, "compress": codecs, "images": self.images}

    @classmethod
    def create(
        cls,
        *,
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        compress: Mapping[str, str] | None = None,
        layout: str = "full",
        images: str = "auto",
        tags: Mapping[str, str] | None = None,
    ) -> "WriteOptions":
        """Checked options from what a user typed."""
        rows = max_rows_per_file
        if rows is not None and (not isinstance(rows, Integral) or rows < 1):
            raise UsageError(
                f"{option('max_rows_per_file')} is {rows!r}", "Give a whole number of at least 1."
            )
        if layout not in LAYOUTS:
            raise UsageError(f"layout {layout!r} is unknown", f"Choose {' or '.join(LAYOUTS)}.")
        if images not in IMAGES:
            raise UsageError(f"{option('images')} is {images!r}", f"Choose {' or '.join(IMAGES)}.")
        tags, compress = as_dict(tags, "tags"), as_dict(compress, "compress")
        for key in tags:
            if not key or key.lower() in RESERVED_COLUMNS:
                raise UsageError(f"tag {key!r} would replace a standard column", "Give it another name.")
        return cls(
            None if rows is None else int(rows),
            DEFAULT_FILE_SIZE if max_file_size is None else parse_size(max_file_size),
            {column: Codec.parse(str(codec)) for column, codec in compress.items()},
            layout,
            {key: str(value) for key, value in tags.items()},
            images,
        )


def checked_seconds(seconds: object, name: str) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise UsageError(f"{name} is {seconds!r}", "Give a number of seconds above 0.")
    return float(seconds)


def parse_size(size: int | str) -> int:
    """Bytes from a number or from text such as `64MB` (powers of 1,000) or `64MiB` (powers of 1,024)."""
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if (total := int(float(number) * (1024 if binary else 1000) ** power)) > 0:
            return total
    raise UsageError(f"file size {size!r} is not a positive size", "Write it like 500000, 64MB or 1GiB.")
