"""Taking the later steps of a very long episode a stretch at a time, so that it never has to fit in memory.

A stretch becomes one row, with the product of its ratios and the discounted sum of its rewards. Weighting a
reward by the ratios up to the end of its stretch leaves every unbiased estimator unbiased.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.estimators.blocks import SINGLE_STEPS, STRETCH

# Only a shortened episode has these: each row's number of steps, and its rewards without a discount.
STEPS, PLAIN_REWARDS = "steps", "plain_rewards"


def shortened(batches: Iterable[Episodes], gamma: float) -> Iterator[Episodes]:
    """Yield whole, scored episodes, with each long one shortened. Its pieces must follow each other."""
    done: list[Episodes] = []
    rest: list[Episodes] = []
    for batch in batches:
        short = batch.whole & (batch.lengths <= SINGLE_STEPS)
        if short.any():
            yield batch.filter(short)
        for position in np.flatnonzero(~short).tolist():
            for part in batch.slice(position, position + 1).split():
                piece = concat([*rest, part]).joined()
                stop, ends = int(piece.first_t[0]) + piece.num_steps, piece.endings[0] != Ending.OPEN
                ready = piece.num_steps - (0 if ends else max(stop - SINGLE_STEPS, 0) % STRETCH)
                done += [_by_stretch(piece.slice_rows(0, ready), gamma)] if ready else []
                rest = [piece.slice_rows(ready, piece.num_steps)] if ready < piece.num_steps else []
            if ends:
                steps = concat(done).steps
                yield replace(
                    done[-1], first_t=np.zeros(1, np.int64), offsets=np.array([0, len(steps)]), steps=steps
                )
                done = []


def _by_stretch(piece: Episodes, gamma: float) -> Episodes:
    within = np.maximum(piece.t - SINGLE_STEPS, 0) % STRETCH
    starts, discounts = np.flatnonzero(within == 0), gamma**within
    sizes, columns = np.diff(starts, append=piece.num_steps), {}
    for name in piece.columns:
        kind, _, policy = name.partition("/")
        if kind == "ratio":
            columns[name] = np.add.reduceat(piece.column(name), starts)
        elif kind in ("rewards", "tail"):
            columns[name] = np.add.reduceat(discounts * piece.column(name), starts)
        elif kind == "q":  # So that the stretch's residual is the discounted sum of its steps' residuals.
            later = np.where(within > 0, piece.column(f"v/{policy}"), 0.0)
            columns[name] = np.add.reduceat(discounts * (piece.column(name) - later), starts)
        else:
            columns[name] = piece.steps[name].take(starts + sizes - 1 if kind == "time" else starts)
    columns |= {STEPS: sizes, PLAIN_REWARDS: np.add.reduceat(piece.rewards, starts)}
    return replace(piece, offsets=np.array([0, len(starts)]), steps=pa.record_batch(columns))
