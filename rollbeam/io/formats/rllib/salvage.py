"""Records are decoded many at a time. When that fails, halving finds the ones at fault."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.coerce import form_of
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Space
from rollbeam.errors import DataError, describe

_T = TypeVar("_T")
Reject = Callable[[int, DataError], None]


@contextlib.contextmanager
def malformed() -> Iterator[None]:
    """Turn what numpy and Arrow raise on values of the wrong kind into a DataError."""
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"a value is not of the kind that RLlib writes ({describe(error)[:200]})", "Correct or remove it."
        ) from error


def sound_spans(
    start: int, stop: int, decode: Callable[[int, int], _T], reject: Reject
) -> Iterator[tuple[int, int, _T]]:
    """The spans of records that decode, with their values. `reject` gets each other record and its error."""
    try:
        with malformed():
            value = decode(start, stop)
    except DataError as error:
        problem = error
    else:
        yield start, stop, value
        return
    if stop - start == 1:
        reject(start, problem)
        return
    middle = (start + stop) // 2
    yield from sound_spans(start, middle, decode, reject)
    yield from sound_spans(middle, stop, decode, reject)


def salvaged(count: int, decode: Callable[[Array], Episodes], reject: Reject) -> list[Episodes]:
    """The records that decode and have the shapes that most of them have. `decode` takes their positions."""
    spans = list(sound_spans(0, count, lambda start, stop: decode(np.arange(start, stop)), reject))
    if len(spans) < 2:
        return [batch for *_, batch in spans]
    forms: dict[str, collections.Counter[Space]] = collections.defaultdict(collections.Counter)
    for start, stop, batch in spans:
        for name, space in batch.spec.spaces.items():
            forms[name][form_of(space)] += stop - start
    usual = {name: max(counts, key=counts.__getitem__) for name, counts in forms.items()}
    kept, batches = np.zeros(count, bool), []
    for start, stop, batch in spans:
        odd = [name for name, space in batch.spec.spaces.items() if form_of(space) != usual[name]]
        kept[start:stop] = not odd
        batches += [] if odd else [batch]
        for record in range(start, stop) if odd else ():
            found = (
                f"column {odd[0]!r} is {form_of(batch.spec.spaces[odd[0]])} here, but {usual[odd[0]]} nearby"
            )
            remedy = "Every step needs the same form: pad the values, or convert these separately."
            reject(record, DataError(found, remedy))
    # Together where possible, so that they share the widest dtype.
    with contextlib.suppress(DataError), malformed():
        return [decode(np.flatnonzero(kept))] if batches else []
    return batches
