"""Minari's HDF5 storage: a group for each episode, and a JSON file with the spaces."""

import contextlib
import json
import os
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.gym_spaces import to_gymnasium
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Space, Tensor, Text, leaf_spaces
from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.media import source_files
from rollbeam.io.export.sequences import EpisodeSlice, SequenceWriter
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions
from rollbeam.io.formats.hdf5 import Hdf5File, import_h5py, info_columns, unusable_name
from rollbeam.io.storage.location import Location

# Older releases refuse this version. Some of them would take raw frames for JPEG.
MINARI_VERSION = "0.5.4"
_SMALLEST_IMAGE_SIDE = 32


class MinariWriter(SequenceWriter):
    reuses_media = surveys_media = True

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._infos = info_columns(self)
        self._episodes = 0
        self._as_jpeg = _keeps_jpeg(contents)
        self._file = Hdf5File(self.name, output.new_path())

    @classmethod
    def check_installed(cls) -> None:
        import_h5py(cls.name)

    @classmethod
    def check_spec(cls, spec: Spec) -> None:
        for name in ("obs", "actions"):
            if (key := unusable_name(name, spec.spaces[name])) is not None:
                raise UsageError(
                    f"{name} has the key {key!r}, which cannot name an array in minari's HDF5 file",
                    "Rename it, or export to another format.",
                )

    def arrays(self, batch: Episodes) -> dict[str, Nest]:
        infos = {name: extra.values(batch) for name, extra in self._infos.items()}
        return {"actions": batch.actions, "rewards": batch.rewards, **({"infos": infos} if infos else {})}

    def observations(self, column: pa.Array, batch: Episodes) -> Nest:
        values, leaves = super().observations(column, batch), iter(leaf_spaces(batch.spec.observation))

        def stored(images: Array) -> Array:
            if not _is_image(next(leaves)[1]):
                return images
            # Only a new_obs inside an episode can be unknown, and that is not written.
            unknown = np.ma.getmaskarray(images).reshape(len(images), -1)[:, 0]
            cells = np.empty(len(images), object)
            for row, file in enumerate(source_files(np.ma.getdata(images), batch.media, ["JPEG"])):
                if file is None and not unknown[row]:
                    raise DataError(
                        "a JPEG does not give the same pixels each time",
                        f"Export the pixels themselves with {option('images', 'raw')}.",
                    )
                cells[row] = np.frombuffer(file or b"", np.uint8)
            return cells

        return map_nest(stored, values) if self._as_jpeg else values

    def extend(self, stretch: EpisodeSlice) -> None:
        group, ends = (
            self._file.root.require_group(f"episode_{self._episodes}"),
            stretch.ending != Ending.OPEN,
        )
        arrays = dict(stretch.columns)
        arrays["observations"] = arrays.pop("obs")
        for name, flag in (("terminations", Ending.TERMINATED), ("truncations", Ending.TRUNCATED)):
            arrays[name] = np.zeros(stretch.length, bool)
            arrays[name][-1] = bool(stretch.ending & flag)
        for name, values in arrays.items():
            self._file.append(group, name, values, is_all=ends and not stretch.first_t)
        if ends:
            steps, eps_id = stretch.first_t + stretch.length, stretch.eps_id.replace("\0", "\\0")
            group.attrs.update(id=self._episodes, total_steps=steps, eps_id=eps_id)
            self._episodes += 1

    def abandon(self) -> None:
        del self._file.root[f"episode_{self._episodes}"]

    def finish(self) -> Json:
        self.warn_of_breaks()
        spec, dataset_id = self.contents.schema.spec, _dataset_id(self.options.destination)
        if not re.fullmatch(r"[-\w/]+-v\d+", dataset_id):
            self.warn(
                f"Minari loads {dataset_id!r}, but lists and describes only datasets named like name-v0."
            )
        leaves = [leaf for space in (spec.observation, spec.action) for _, leaf in leaf_spaces(space)]
        if any(type(leaf) is Tensor or leaf == Text() for leaf in leaves):
            self.warn(
                "Minari needs spaces, which the source does not declare, so they span each type's whole "
                f"range. Give the real ones with {option('spaces', 'ENV')}."
            )
        self.output.add_data(self._file.finish(), "main_data.hdf5")
        metadata = {
            "dataset_id": dataset_id,
            "minari_version": MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": self._as_jpeg,
            "total_episodes": self._episodes,
            "total_steps": self.totals.steps,
            "dataset_size": round(self.output.files[-1].bytes / 1e6, 1),
            "observation_space": json.dumps(_described(to_gymnasium(spec.observation))),
            "action_space": json.dumps(_described(to_gymnasium(spec.action))),
            **self._environment(),
        }
        self.output.add_bytes(json.dumps(metadata).encode(), "data/metadata.json")
        return {}

    def _environment(self) -> Json:
        """What `recover_environment` needs, if all rows came from one registered id without arguments."""
        # A live recorder knows the id, but not the arguments and wrappers.
        origins = [origin for origin in self.contents.origins if origin.get("command") != "delete"]
        names = {None if origin.get("env_kwargs", True) else origin.get("env") for origin in origins}
        if len(names) == 1 and (registered := gym.registry.get(str(names.pop()))) is not None:
            with contextlib.suppress(TypeError, ValueError):  # Its entry point or arguments are not JSON.
                return {"env_spec": registered.to_json()}
        return {}

    def close(self) -> None:
        self._file.close()


def _is_image(space: Space) -> bool:
    """Whether Minari takes the space's values for JPEG files, in a dataset that has any."""
    if not isinstance(space, Tensor) or space.dtype != "uint8" or len(space.shape) not in (2, 3):
        return False
    box = to_gymnasium(space)
    is_full = isinstance(box, gym.spaces.Box) and (box.low == 0).all() and (box.high == 255).all()
    return bool(is_full) and min(space.shape[:2]) >= _SMALLEST_IMAGE_SIDE


def _keeps_jpeg(contents: ExportContents) -> bool:
    """Minari has one switch for all images, so each must still be the JPEG that it came in."""
    spec = contents.schema.spec
    if any(_is_image(leaf) for _, leaf in leaf_spaces(spec.action)):
        return False
    images = {path: leaf for path, leaf in leaf_spaces(spec.observation, "obs") if _is_image(leaf)}
    # Minari's releases differ on whether one channel on an axis of its own makes an image.
    return bool(images) and all(
        path in contents.media and contents.media[path].is_jpeg and getattr(leaf, "shape", ())[2:] != (1,)
        for path, leaf in images.items()
    )


def _dataset_id(destination: Location) -> str:
    """Minari expects the path below its root, namespace included."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().absolute()
    path = Path(destination.url)
    return path.relative_to(root).as_posix() if root in path.parents else destination.name


def _described(space: gym.Space[object]) -> Json:
    kind: Json = {"type": type(space).__name__}
    if isinstance(space, gym.spaces.Dict):
        return kind | {"subspaces": {key: _described(member) for key, member in space.items()}}
    if isinstance(space, gym.spaces.Tuple):
        return kind | {"subspaces": [_described(member) for member in space.spaces]}
    if isinstance(space, gym.spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return kind | lengths | {"charset": space.characters}
    if isinstance(space, gym.spaces.MultiBinary):
        return kind | {"n": space.n}
    kind["dtype"] = str(space.dtype)
    if isinstance(space, gym.spaces.Discrete):
        return kind | {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return kind | {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, gym.spaces.Box)
    low, high = (side.astype(float) if side.itemsize > 8 else side for side in (space.low, space.high))
    return kind | {"shape": space.shape, "low": low.tolist(), "high": high.tolist()}
