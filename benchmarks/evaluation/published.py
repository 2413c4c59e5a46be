"""Our errors on ModelFail and ModelWin, beside those of Thomas and Brunskill (2016)."""

import csv
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rollbeam.estimators.registry import ESTIMATORS
from tests.evaluation.cases import evaluate, values
from tests.evaluation.tabular import model_fail, model_win, save_policy
from tests.support.cli import PROJECT

PUBLISHED = PROJECT.parent / "shared" / "samples" / "evaluation" / "thomas-brunskill-2016-mse.csv"
CHART = PROJECT / "docs" / "images" / "published-errors.png"
TRIALS, SIZES = 128, (19, 67, 259, 1027, 4099)
NAMES = {key: "AM" if key == "dm" else key.upper() for key, each in ESTIMATORS.items() if not each.markov}
# The logging policy's probabilities. The target's are the reverse where the action matters.
DOMAINS = {
    "ModelFail": (model_fail(), [[0.88, 0.12]] * 3),
    "ModelWin": (model_win(), [[0.73, 0.27], [0.5, 0.5], [0.5, 0.5]]),
}


def squared_errors(mdp, logger, count, folder):
    rng, target = np.random.default_rng(count), logger[:, ::-1]
    table = save_policy(folder / "target.json", target if mdp.seen is None else target[:1])
    trials = [
        values(evaluate(mdp.play(rng, count, logger, target), table, estimators="all")) for _ in range(TRIALS)
    ]
    truth = mdp.solve(target)[1]
    return {key: float(np.mean([(trial[key] - truth) ** 2 for trial in trials])) for key in NAMES}


def main():
    with PUBLISHED.open() as file:
        published = {(row["domain"], int(row["n"])): row for row in csv.DictReader(file)}
    figure = Figure(figsize=(11, 5), layout="constrained")
    for panels, (domain, (mdp, logger)) in zip(
        figure.subplots(2, 4, sharex=True, sharey="row"), DOMAINS.items(), strict=True
    ):
        with tempfile.TemporaryDirectory() as folder:
            ours = [squared_errors(mdp, np.array(logger), count, Path(folder)) for count in SIZES]
        for position, (key, name) in enumerate(NAMES.items()):
            mine, theirs = [row[key] for row in ours], [float(published[domain, n][name]) for n in SIZES]
            print(
                domain,
                key,
                *(f"{a:.3g} ({a / b:.2f}x)" for a, b in zip(mine, theirs, strict=True)),
                sep=" | ",
            )
            axes, colour = panels[position // 2], f"C{position % 2}"
            axes.loglog(SIZES, mine, color=colour, marker=".", label=f"{key.upper()}, ours")
            axes.loglog(SIZES, theirs, color=colour, linestyle="--", label=f"{key.upper()}, published")
            axes.legend(fontsize="x-small", frameon=False)
        panels[0].set_ylabel(f"{domain}\nmean squared error")
    figure.supxlabel("Episodes", fontsize="medium")
    figure.savefig(CHART, dpi=90)


if __name__ == "__main__":
    main()
