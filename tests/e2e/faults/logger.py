"""Loggers that write as real ones do, and keep their own list of the steps that they have written."""

import bz2
import gzip
import json
import os
import re
import shutil
import time
from dataclasses import dataclass

START = 1_790_000_000
KEYS = {
    "steps": ("episode", "step"),
    "sequence": ("episode", "sequence_number"),
    "times": ("episode", "timestamp"),
    "ids": ("episode",),
    "flags": (),
    "steps without ids": ("step",),
    "bandit": (),
}


@dataclass(frozen=True)
class Step:
    """`serial` counts all the steps of all hosts, and is the observation."""

    serial: int
    episode: int
    t: int
    done: bool

    def cells(self, kind):
        keys = {
            "episode": f"e{self.episode}",
            "step": self.t,
            "sequence_number": self.serial,
            "timestamp": START + self.serial / 4,
        }
        values = {"obs": self.serial, "action": self.serial % 3, "reward": self.serial * 0.375}
        ends = {} if kind in ("bandit", "steps without ids") else {"terminated": self.done}
        return {name: keys[name] for name in KEYS[kind]} | ends | values


class Host:
    """One machine's log, in a folder of its own."""

    def __init__(self, rng, folder, kind, suffix):
        self.rng, self.kind, self.suffix, self.path = rng, kind, suffix, folder / f"app.{suffix}"
        self.style = rng.choice(["numbers", "dates", "copy and truncate"])
        self.written, self.rest, self.days = [], "", 0
        folder.mkdir(parents=True)

    def _append(self, text):
        with open(self.path, "a") as file:
            file.write(text)

    def finish_line(self):
        if self.rest:
            self._append(self.rest)
        self.rest = ""

    def write(self, step, whole=True):
        self.finish_line()
        cells = step.cells(self.kind)
        line = (json.dumps(cells) if self.suffix == "jsonl" else ",".join(map(str, cells.values()))) + "\n"
        if self.suffix == "csv" and not (self.path.exists() and self.path.stat().st_size):
            self._append(",".join(cells) + "\n")
        cut = len(line) if whole else self.rng.randrange(1, len(line))
        self._append(line[:cut])
        self.rest = line[cut:]
        self.written.append(step)

    def _rotated(self):
        return sorted(path for path in self.path.parent.iterdir() if path != self.path)

    def rotate(self, meanwhile):
        """As logrotate does it. `meanwhile` is called at each moment at which a run may look."""
        self.finish_line()
        if not self.path.exists():
            return
        if self.style == "dates":
            self.days += 1
            self.path.rename(f"{self.path}-2027{self.days // 28 + 1:02d}{self.days % 28 + 1:02d}")
            return
        numbered = [(re.fullmatch(r".*\.(\d+)(\.\w+)?", path.name), path) for path in self._rotated()]
        for match, path in sorted(numbered, key=lambda each: -int(each[0][1])):
            path.rename(f"{self.path}.{int(match[1]) + 1}{match[2] or ''}")
        meanwhile()
        if self.style == "numbers":
            self.path.rename(f"{self.path}.1")
        else:
            shutil.copy(self.path, f"{self.path}.1")
            meanwhile()
            os.truncate(self.path, 0)

    def compress(self, meanwhile):
        if plain := [path for path in self._rotated() if path.suffix not in (".gz", ".bz2")]:
            path, (ending, codec) = self.rng.choice(plain), self.rng.choice([("gz", gzip), ("bz2", bz2)])
            packed, target = codec.compress(path.read_bytes()), path.with_name(f"{path.name}.{ending}")
            for part in (packed[: len(packed) // 2], packed):
                target.write_bytes(part)
                meanwhile()
            path.unlink()


class Loggers:
    """One or two hosts that play episodes. Where steps can be told apart, they send some again."""

    def __init__(self, rng, folder, kind):
        suffix = rng.choice(["csv", "jsonl"])
        self.rng, self.kind, self.steps, self.running, self.episodes = rng, kind, [], {}, 0
        self.hosts = [Host(rng, folder / name, kind, suffix) for name in "ab"[: rng.choice([1, 2])]]
        self.has_keys = len(KEYS[kind]) == 2

    def _next_step(self, slot, ends=False):
        if slot not in self.running:
            self.running[slot], self.episodes = (self.episodes, 0), self.episodes + 1
        (episode, t), done = self.running.pop(slot), ends or self.kind == "bandit" or self.rng.random() < 0.2
        self.running |= {} if done else {slot: (episode, t + 1)}
        self.steps.append(Step(len(self.steps), episode, t, done))
        return self.steps[-1]

    def act(self, meanwhile):
        rng, host = self.rng, self.rng.choice(self.hosts)
        # With keys, any host serves any episode. With ids alone each serves two, and else one.
        slots = range(3) if self.has_keys else [(host.path, n) for n in range(1 + (self.kind == "ids"))]
        action = rng.choices(
            ["append", "half", "rotate", "compress", "repeat", "restart"], [6, 2, 3, 2, 2, 1]
        )[0]
        if action in ("append", "half"):
            for left in reversed(range(rng.randint(1, 6))):
                host.write(self._next_step(rng.choice(slots)), whole=bool(left) or action == "append")
        elif action == "rotate":
            if "episode" not in KEYS[self.kind] and slots[0] in self.running:
                host.write(self._next_step(slots[0], ends=True))  # Nothing would tell that it goes on.
            host.rotate(meanwhile)
        elif action == "compress":
            host.compress(meanwhile)
        elif action == "repeat" and self.has_keys:
            for step in host.written[-rng.randint(1, 4) :]:
                host.write(step)
        elif action == "restart" and self.kind != "flags":  # Its episodes never end.
            self.running = {slot: each for slot, each in self.running.items() if slot not in slots}

    def stop(self):
        for host in self.hosts:
            host.finish_line()


def age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)
