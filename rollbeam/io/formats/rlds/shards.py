"""Finding a dataset's shards, from dataset_info.json and the names that are there."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Part
from rollbeam.io.formats.manifests import interpreting, read_json
from rollbeam.io.formats.names import some
from rollbeam.io.formats.path_templates import PathTemplate
from rollbeam.io.formats.rlds.features import parse_features
from rollbeam.io.formats.rlds.layout import RldsLayout, lay_out
from rollbeam.io.storage import Entry, Location

FEATURES, INFO = "features.json", "dataset_info.json"
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_FIELDS = ("DATASET", "SPLIT", "FILEFORMAT", "SHARD_INDEX", "NUM_SHARDS", "SHARD_X_OF_Y")
_SHARD_NAME = re.compile(r"\.tfrecords?(?:-([0-9]{1,18})(?:-of-[0-9]+)?)?$")


@dataclass(frozen=True)
class Shard:
    """One TFRecord file of a dataset.

    `position` tells it from an identical shard of its dataset. `records` is what the metadata says.
    """

    folder: Location
    layout: RldsLayout
    warnings: tuple[str, ...]
    split: str | None
    position: str
    records: int | None


def is_shard_name(name: str) -> bool:
    return _SHARD_NAME.search(name) is not None


def find_shards(folder: Location, files: Mapping[str, Entry], columns: Container[str] | None) -> list[Part]:
    document = read_json(files[FEATURES])
    with interpreting(files[FEATURES].location):
        layout = lay_out(parse_features(document), columns)
    listed: dict[str, tuple[str | None, str, int | None]] = {}
    if INFO in files:
        document = read_json(files[INFO])
        with interpreting(files[INFO].location):
            listed = dict(_listed(document))
    warnings = list(layout.warnings)
    if absent := [name for name in listed if name not in files]:
        warnings.append(f"{INFO} lists shards that are absent, and so were not read: {some(absent)}.")
    unlisted = {name: _from_name(name) for name in files if is_shard_name(name) and name not in listed}
    if unlisted and listed:
        warnings.append(f"shards that {INFO} does not list were read too: {some(list(unlisted))}.")
    shards = listed | unlisted
    return [
        Part((entry,), Shard(folder, layout, tuple(warnings), *shards[name]))
        for name, entry in files.items()
        if name in shards
    ]


def _listed(info: Any) -> Iterator[tuple[str, tuple[str, str, int]]]:
    if (kind := info.get("fileFormat") or "tfrecord") != "tfrecord":
        raise DataError(
            f"the shards are {kind!r} files, and only TFRecord is read",
            "Rewrite them with `tfds convert_format --out_file_format=tfrecord`.",
        )
    for split in info.get("splits", ()):
        template = PathTemplate.parse(split.get("filepathTemplate") or _USUAL_TEMPLATE, _FIELDS)
        name, lengths = split["name"].encode().decode(), split.get("shardLengths", ())
        width = max(5, len(str(len(lengths))))
        count = str(len(lengths)).zfill(width)
        values = {"DATASET": info.get("name", ""), "SPLIT": name, "FILEFORMAT": kind, "NUM_SHARDS": count}
        for index, length in enumerate(lengths):
            number = str(index).zfill(width)
            path = template.expand(values | {"SHARD_INDEX": number, "SHARD_X_OF_Y": f"{number}-of-{count}"})
            yield path, (name, str(index), int(length))


def _from_name(name: str) -> tuple[str | None, str, None]:
    """The split and position that the usual template would have given this name."""
    match = _SHARD_NAME.search(name)
    if match is None or match[1] is None or "/" in name or "-" not in name[: match.start()]:
        return None, name, None
    return name[: match.start()].partition("-")[2], str(int(match[1])), None
