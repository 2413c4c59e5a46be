"""Starting worker processes, and ending them with their parent."""

import multiprocessing
import multiprocessing.context
import os
import sys
import threading
import types
from typing import Any

_starting = threading.Lock()


class _Process(multiprocessing.context.SpawnProcess):
    def start(self) -> None:
        with _starting:
            main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            try:
                super().start()
            finally:
                sys.modules["__main__"] = main


class Spawner(multiprocessing.context.SpawnContext):
    """Multiprocessing's `spawn`, except that a new process does not run the caller's script again.

    So a script needs no `__main__` guard, and what it defines must be sent with cloudpickle.
    """

    def __init__(self) -> None:
        self.processes: list[_Process] = []

    def Process(self, *arguments: Any, **keywords: Any) -> _Process:  # type: ignore[override]
        self.processes.append(process := _Process(*arguments, **keywords))
        return process


def exit_with_parent() -> None:
    """Have this process end soon after its parent, also if that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
