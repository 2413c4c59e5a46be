"""Applying `--done-means` and `--time-limit` to the endings that a source leaves unexplained."""

from dataclasses import replace

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.errors import DataError, option
from rollbeam.io.formats.options import ReadOptions


def explain_endings(batch: Episodes, options: ReadOptions) -> Episodes:
    """An episode of exactly the time limit was truncated; a shorter one that ended was terminated."""
    if options.done_means is None and options.time_limit is None:
        return batch
    endings, unknown = batch.endings.copy(), batch.endings == Ending.UNKNOWN
    endings[unknown] = Ending.TRUNCATED if options.done_means == "truncated" else Ending.TERMINATED
    if options.time_limit is not None:
        lengths = batch.first_t + batch.lengths
        if (longer := np.flatnonzero(lengths > options.time_limit)).size:
            raise DataError(
                f"episode {batch.id_column[int(longer[0])].as_py()} has at least {lengths[longer[0]]} "
                f"steps, more than {option('time_limit', options.time_limit)}",
                "Give the environment's real limit.",
            )
        endings[(lengths == options.time_limit) & (unknown | (endings == Ending.OPEN))] = Ending.TRUNCATED
    return replace(batch, endings=endings)
