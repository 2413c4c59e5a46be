"""Running torch without leaving a trace on the process, and moving values between it and numpy."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.errors import RollbeamError, describe, require

# torch has one generator for the whole process, and a worker may have several threads.
_GENERATOR_LOCK = threading.RLock()


def import_torch() -> Any:
    return require("torch", extra="learn", purpose="A torch policy")


def is_module(value: object) -> bool:
    """Whether it is an `nn.Module`. Nothing can be one before torch is imported."""
    nn = sys.modules.get("torch.nn")
    return isinstance(value, getattr(nn, "Module", ()))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generator, if torch is imported, and afterwards put back the caller's."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is None:
        yield
        return
    with _GENERATOR_LOCK:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """No gradients, and one thread: workers already fill the cores, and it fixes the order of sums."""
    torch = import_torch()
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with torch.no_grad():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextlib.contextmanager
def unpickling(what: str, remedy: str) -> Iterator[None]:
    """Explains a failure to rebuild saved objects. Their classes may be in the working folder."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with seeded(0):
            yield
    except RollbeamError:
        raise
    except Exception as error:
        if isinstance(error, ImportError) or "Can't get attribute" in str(error):
            remedy = "Put the classes that it uses in a module that can be imported here."
        raise PolicyFailure(f"it does not load as {what} ({describe(error)})", remedy) from error


def gaussian_parameters(normal: Any) -> Any:
    """The means, then the log standard deviations, of a `torch.distributions.Normal` with a batch axis."""
    mean, std = (part.reshape(len(part), -1).double() for part in (normal.loc, normal.scale))
    return import_torch().cat([mean, std.log()], dim=1)
