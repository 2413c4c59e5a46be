"""Writes the stored samples of a new format version: `python -m tests.release.write FOLDER`.

A released version's folder is never written again.
"""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import rollbeam as rb
from rollbeam.cli.main import run
from tests import conftest  # noqa: F401  It keeps the cloud clients from looking anything up.
from tests.release import contents
from tests.support import media
from tests.support.lerobot_files import painted
from tests.support.servers import running_store


def play(env):
    for episode, length in enumerate(contents.LENGTHS):
        env.reset()
        for t in range(length):
            env.add_outputs(**contents.outputs(episode, t))
            env.step(contents.action(episode, t))


def stacked_episodes():
    for episode, length in enumerate(contents.STACKED_LENGTHS):
        seen = [contents.stacks(episode, t) for t in range(length + 1)]
        obs = {key: np.array([each[key] for each in seen]) for key in seen[0]}
        zeros = np.zeros(length)
        yield rb.Episodes.from_arrays(
            obs=obs, actions=zeros, rewards=zeros, terminated=True, ids=str(episode)
        )


def write_media(folder, scratch):
    """Frame `t` shows the number `t`, as video, PNG and JPEG."""
    images = np.stack([painted(number) for number in range(contents.FILMED)])
    media.lerobot_video(scratch / "video", [contents.FILMED], "h264 b-frames", images)
    for name in ("png", "jpeg"):
        media.lerobot_images(scratch / name, [media.encoded(image, name.upper()) for image in images])
    for name in ("video", "png", "jpeg"):  # Through `write`, as the log would keep a source's path.
        rb.convert(scratch / name, scratch / f"{name}-rows", workers=1)
        rb.write(rb.open_dataset(scratch / f"{name}-rows").episodes(), folder / name)


def checksums(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "SHA256SUMS")
    return "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(folder)}\n" for path in files
    )


def main(folder, scratch):
    folder.mkdir()
    live = {"infos": True, "tags": {"site": "north"}, "spool": scratch / "spool", "max_rows_per_file": 3}
    for layout in ("full", "compact"):
        with rb.RecordEpisodes(contents.EverySpace(), folder / layout, layout=layout, **live) as env:
            play(env)

    rb.write(stacked_episodes(), folder / "stacks")
    rb.write(stacked_episodes(), folder / "raw", images="raw")
    rb.write(stacked_episodes(), folder / "lz4", compress={"obs": "lz4"})
    write_media(folder, scratch)

    # A recorder whose store fails leaves its rows in the spool.
    env = rb.RecordEpisodes(contents.EverySpace(), scratch / "broken" / "data", **live)
    (scratch / "broken").write_text("a file where the folder should be")
    env.reset()
    for t in range(2):
        env.step(contents.action(0, t))
    try:
        env.close()
    except rb.RollbeamError:
        (left,) = (path for path in (scratch / "spool").iterdir() if path.is_dir())
        shutil.copytree(left, folder / "spool")

    with running_store("s3") as store:  # The log keeps its sources' names, which a local path would spoil.
        for hour in range(contents.HOURS):
            written = contents.write_log(scratch / "logs", hour)
            store.location(f"logs/{written.name}").write_bytes(written.read_bytes())
            assert run(["convert", f"{store.url}/logs", str(folder / "converted"), *store.arguments]) == 0
        store.location("counted.csv").write_bytes(contents.counted_log(10, 20).encode())
        assert run(["convert", f"{store.url}/counted.csv", str(folder / "counted"), *store.arguments]) == 0
        corrected = ["convert", f"{store.url}/corrected.csv", str(folder / "replaced"), *store.arguments]
        for numbers in ((10, 20, 30), (10, 25)):
            store.location("corrected.csv").write_bytes(contents.counted_log(*numbers).encode())
            assert run([*corrected, "--replace"]) == 0
    maintained = shutil.copytree(folder / "converted", folder / "maintained")
    rb.compact(maintained), rb.clean(maintained, keep_versions=0)
    rb.delete(maintained, "eps_id = 'e21'", yes=True)
    env, *amount = contents.RECORDING
    assert run(["record", env, str(folder / "recorded"), *amount]) == 0

    step = {"obs": contents.observation(0, 0), "actions": contents.action(0, 0), "rewards": 0.5}
    event = rb.encode_step("e", 0, **step, new_obs=contents.observation(0, 1), terminateds=True)
    (folder / "event.msgpack").write_bytes(event)
    (folder / "SHA256SUMS").write_text(checksums(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rollbeam-") as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
