"""One Parquet file of a dataset: its format version, and reading it from its own footer."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import Path, is_known, one_array
from rollbeam.episodes.media import Media
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import PIECE_COLUMNS, RowSchema, Spec
from rollbeam.episodes.transitions import from_transitions
from rollbeam.errors import DataError, RollbeamError, describe
from rollbeam.io.dataset.images.cells import (
    ENCODINGS,
    FileImages,
    NoImages,
    image_leaves,
    open_cells,
    stored_bytes,
    with_leaves,
)
from rollbeam.io.dataset.images.contract import ImageLeaf, Segment, StoredImages
from rollbeam.io.dataset.images.stacks import DeferredStacks
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.segments import row_group_offsets, segment_offsets

FORMAT_VERSION = 2
# A commit or a file lists what its reader must know beyond the version, so additions need no new one.
KNOWN_FEATURES = frozenset(ENCODINGS)
FOOTER_KEY = b"rollbeam"
_CODECS = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4"}
# About how many times larger a Parquet footer is in memory than in its file.
_FOOTER_GROWTH = 10


class OtherVersion(DataError):
    """Stored data that is not damaged, but in a format that this release does not know."""

    code = "other_version"


def check_version(document: Mapping[str, Any], place: object) -> None:
    """Refuse a stored document that needs a later release."""
    if type(version := document["format_version"]) is not int or version < 1:
        raise ValueError(f"format_version is {version!r:.40}")
    if version > FORMAT_VERSION:
        cause = f"has format version {version}, and this Rollbeam reads up to version {FORMAT_VERSION}"
        raise OtherVersion(cause, "Upgrade Rollbeam.", place=place)
    if unknown := sorted(set(document.get("features", ())) - KNOWN_FEATURES):
        cause = f"needs the feature {unknown[0]!r:.60}, which this Rollbeam lacks"
        raise OtherVersion(cause, "Upgrade Rollbeam.", place=place)


def recorded_encoding(options: WriteOptions, spec: Spec) -> dict[str, Any]:
    """What the log keeps of the options. `images` means nothing for rows without any."""
    return {name: value for name, value in options.encoding.items() if name != "images" or image_leaves(spec)}


def has_successor(batch: Episodes) -> Array:
    """Per row, whether the next row is of the same piece."""
    inside = np.ones(batch.num_steps, bool)
    inside[batch.offsets[1:] - 1] = False
    return inside


def with_next_observations(batch: Episodes) -> Episodes:
    """`batch` with each null `new_obs` inside a piece taken from the following row's `obs`."""
    obs, new_obs = batch.steps["obs"], batch.steps["new_obs"]
    if not new_obs.null_count:
        return batch
    stored = is_known(new_obs)
    follows = has_successor(batch) & ~stored
    if not follows.any():
        return batch
    source = np.where(stored, len(obs) + np.cumsum(stored) - 1, np.arange(1, len(obs) + 1))
    pool = pa.concat_arrays([obs, new_obs.drop_null()])
    return batch.with_column("new_obs", pool.take(pa.array(source, mask=~(stored | follows))))


@contextlib.contextmanager
def reading(place: object, remedy: str = "Restore it from a copy.") -> Iterator[None]:
    """Turn whatever a damaged Parquet file raises into an error that names it."""
    try:
        yield
    except RollbeamError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"not a readable Parquet file ({describe(error)})", remedy, place=place) from error


class Footer:
    """What a data file says of itself. It needs no open file, and saves parsing when that is opened again."""

    def __init__(self, file: pq.ParquetFile, place: object) -> None:
        self.metadata = file.metadata
        document = json.loads(self.metadata.metadata[FOOTER_KEY])
        check_version(document, place)
        self.is_compact = document["layout"] == "compact"
        steps = [field for field in file.schema_arrow if field.name not in PIECE_COLUMNS]
        self.schema = RowSchema(pa.schema(steps), Spec.from_json(document))
        self.types = {field.name: field.type for field in steps}
        leaves = {leaf.path: leaf for leaf in image_leaves(self.schema.spec)}
        self.images = {
            leaves[tuple(each["path"])]: ENCODINGS[each["encoding"]] for each in document.get("images", ())
        }
        self.segments = segment_offsets(self.metadata, self.row_groups) if self.images else None
        self.nbytes = _FOOTER_GROWTH * self.metadata.serialized_size

    @functools.cached_property
    def row_groups(self) -> Array:
        return row_group_offsets(self.metadata)


class DataFile:
    """Reads a file that `DataFileWriter` wrote, a group at a time, from its own footer alone.

    A group is a Parquet row group or, in a file with encoded images, a segment of one.
    """

    def __init__(self, opened: IO[bytes], place: object, *remedy: str, footer: Footer | None = None) -> None:
        self._reading = functools.partial(reading, place, *remedy)
        with self._reading():
            self._file = pq.ParquetFile(
                opened,
                metadata=footer and footer.metadata,
                page_checksum_verification=True,
                pre_buffer=False,  # Arrow's threads would hold Python's bytes, and can abort it as it exits.
                read_dictionary=["eps_id"],
            )
            self.footer = footer = footer or Footer(self._file, place)
        self.schema, self.metadata = footer.schema, footer.metadata
        self._images, self._segments = footer.images, footer.segments
        self._leaf_at = {path: leaf for leaf in self._images for path in leaf.paths}
        self.encoded_leaves = frozenset(self._leaf_at)
        self._memories = {leaf: dict[str, Any]() for leaf in self._images}
        self.groups = int(self.metadata.num_row_groups) if self._segments is None else len(self._segments) - 1
        self._last_read: tuple[int, dict[tuple[Path, ...], Episodes]] = -1, {}

    @property
    def group_offsets(self) -> Array:
        return self.footer.row_groups if self._segments is None else self._segments

    @property
    def encoding(self) -> dict[str, Any]:
        """As `WriteOptions.encoding`, without the codecs' levels, which Parquet does not keep."""
        group = self.metadata.row_group(0)
        chunks = [group.column(number) for number in range(group.num_columns)]
        codecs = {
            each.path_in_schema: _CODECS.get(each.compression, each.compression.lower()) for each in chunks
        }
        others = {path: codec for path, codec in codecs.items() if codec != "zstd"}
        layout, images = "compact" if self.footer.is_compact else "full", "auto" if self._images else "raw"
        return recorded_encoding(
            WriteOptions.create(layout=layout, compress=others, images=images), self.schema.spec
        )

    def read(
        self, group: int, columns: Container[str] | None = None, leaves: Collection[Path] | None = None
    ) -> Episodes:
        """One group. Of the standard step columns, those not in `columns` come back null.

        So do the members that are not among the `leaves`, in a column that has some there.
        """
        return self.read_deferring(group, columns, leaves, ())[0]

    def read_deferring(
        self,
        group: int,
        columns: Container[str] | None,
        leaves: Collection[Path] | None,
        later: Container[Path],
    ) -> tuple[Episodes, dict[Path, DeferredStacks]]:
        """As `read`, but the images at the paths in `later` may be null in the batch, and come beside it."""
        names = [name for name in self.schema.fields.names if columns is None or name in columns]
        asked = [
            path for name in names for path in [each for each in leaves or () if each[0] == name] or [(name,)]
        ]
        decoded = {path for path in self.encoded_leaves if any(path[: len(each)] == each for each in asked)}
        restore = self.footer.is_compact and "new_obs" in names
        needed = [*asked, *(("obs", *path[1:]) for path in asked if restore and path[0] == "new_obs")]
        with self._reading():
            batch = self._stored(
                group, [*needed, *(each for path in decoded for each in self._leaf_at[path].paths)]
            )
            cells, deferred, opened = self._decoded(group, batch, decoded, later)
        if restore:
            batch = with_next_observations(batch)
        unasked = {
            path: pa.nulls(batch.num_steps, pa.large_binary())
            for path in self.encoded_leaves - (decoded - deferred.keys())
            if path[0] in batch.columns
        }
        batch = with_leaves(batch, cells | unasked).conformed(self.schema.select(columns))
        media = Media.merged(self._images[leaf].media(batch, leaf, each) for leaf, each in opened.items())
        return dataclasses.replace(batch, media=media) if media else batch, deferred

    def outlines(self, groups: range) -> Iterator[tuple[Array, Episodes]]:
        """These groups' pieces without step columns, a row group at a time, and the group of each piece."""
        offsets = self.group_offsets[groups.start : groups.stop + 1]
        owners = self.footer.row_groups.searchsorted(offsets[:-1], "right") - 1
        for number, first, count in zip(
            *np.unique(owners, return_index=True, return_counts=True), strict=True
        ):
            edges = offsets[first : first + count + 1] - self.footer.row_groups[number]
            with self._reading():
                rows = self._row_group(int(number), ()).slice_rows(int(edges[0]), int(edges[-1]))
            rows = rows.cut(edges[1:-1] - edges[0])
            yield groups.start + first + edges[1:].searchsorted(rows.offsets[:-1] + edges[0], "right"), rows

    def images(self, group: int, path: Path) -> StoredImages | None:
        """A leaf's images in one group, still encoded. None if the leaf is plain in this file."""
        if (leaf := self._leaf_at.get(path)) is None:
            return None
        with self._reading():
            rows = self._stored(group, leaf.paths)
            opened = self._open(group, rows, leaf)
        if opened is None:
            return NoImages(leaf.space, rows.num_steps)
        return FileImages(opened[leaf.paths.index(path)], self._reading)

    def _stored(self, group: int, paths: Sequence[Path]) -> Episodes:
        """A group with only these columns or members, whose cells are as stored."""
        if self._segments is None:
            return self._row_group(group, paths)
        number = int(self.footer.row_groups.searchsorted(self._segments[group], "right")) - 1
        start, stop = (self._segments[group : group + 2] - self.footer.row_groups[number]).tolist()
        last, by_paths = self._last_read
        by_paths = by_paths if last == number else {}
        rows = by_paths.get(tuple(paths)) or self._row_group(number, paths)
        if stop - start < rows.num_steps:  # Its other segments are likely to be read next.
            self._last_read = number, by_paths | {tuple(paths): rows}
        return rows.slice_rows(start, stop)

    def _row_group(self, group: int, paths: Sequence[Path]) -> Episodes:
        names = list(dict.fromkeys([*PIECE_COLUMNS, *(path[0] for path in paths)]))
        dotted = list(dict.fromkeys([*PIECE_COLUMNS, *(".".join(path) for path in paths)]))
        table = self._file.read_row_group(group, columns=dotted, use_threads=False)
        # By name, as a name with a dot also selects the struct before the dot.
        arrays = [with_members(one_array(table[name]), self.footer.types.get(name)) for name in names]
        return from_transitions(pa.record_batch(arrays, names=names), self.schema.spec)

    def _open(self, group: int, rows: Episodes, leaf: ImageLeaf) -> Sequence[StoredImages] | None:
        def read(earlier: int) -> pa.Buffer:
            data = stored_bytes(self._stored(earlier, leaf.paths), leaf) if 0 <= earlier < group else None
            if data is None:
                raise ValueError(f"segment {group} needs images that segment {earlier} lacks")
            return data

        return open_cells(
            rows, leaf, self._images[leaf].in_segment(Segment(group, self._memories[leaf], read))
        )

    def _decoded(
        self, group: int, rows: Episodes, paths: Container[Path], later: Container[Path]
    ) -> tuple[dict[Path, pa.Array], dict[Path, DeferredStacks], dict[ImageLeaf, Sequence[StoredImages]]]:
        """The plain cells or deferred images at these paths, and the stored images of the decoded leaves."""
        cells: dict[Path, pa.Array] = {}
        deferred: dict[Path, DeferredStacks] = {}
        stored = {}
        for leaf, encoding in self._images.items():
            wanted = [path for path in leaf.paths if path in paths]
            if wanted and (opened := self._open(group, rows, leaf)):
                images = [opened[leaf.paths.index(path)] for path in wanted]
                if all(path in later for path in wanted) and (found := encoding.defer(images)):
                    deferred.update(zip(wanted, found, strict=True))
                else:
                    cells.update(zip(wanted, encoding.decode(images), strict=True))
                    stored[leaf] = opened
        return cells, deferred, stored


def with_members(column: pa.Array, kind: pa.DataType | None) -> pa.Array:
    """A struct of which only some members were read, with nulls for the others."""
    if kind is None or column.type == kind or not pa.types.is_struct(kind):
        return column
    read = dict(zip(column.type.names, column.flatten(), strict=True))
    members = [
        with_members(read[each.name], each.type) if each.name in read else pa.nulls(len(column), each.type)
        for each in kind
    ]
    return pa.StructArray.from_arrays(members, fields=list(kind), mask=column.is_null())
