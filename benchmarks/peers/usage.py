"""CPU time and peak memory of a process and its descendants, from Linux's /proc.

`python -m benchmarks.peers.usage COMMAND...` measures a whole command. It imports little, because the peak
that the kernel reports for a child is never below the size of the process that started it.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

_POLL_SECONDS = 0.25


def descendants() -> dict[int, float]:
    """The CPU seconds of each living descendant, with those of the children that it has waited for."""
    processes = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat") as file:
            fields = file.read().rpartition(")")[2].split()
            processes[int(name)] = int(fields[1]), sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    found, parents = {}, {os.getpid()}
    while parents:
        children = {pid: seconds for pid, (parent, seconds) in processes.items() if parent in parents}
        found |= children
        parents = set(children)
    return found


def waited_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peak_bytes(pid: int) -> int:
    """0 for a process that has ended."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


def reset_peak(pid: int) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def measure_command(command: list[str]) -> dict[str, object]:
    peaks, ended = [0], threading.Event()

    def poll() -> None:
        while not ended.wait(_POLL_SECONDS):
            peaks.append(sum(map(peak_bytes, descendants())))

    threading.Thread(target=poll, daemon=True).start()
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    seconds = time.perf_counter() - started
    ended.set()
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return {
        "seconds": seconds,
        "cpu": waited_cpu_seconds(),
        "peak": max(largest, *peaks),
        "output": done.stdout,
    }


if __name__ == "__main__":
    print(json.dumps(measure_command(sys.argv[1:])))
