"""One panel for each job and environment, with a bar for each contender."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers.labels import in_order, label, number
from benchmarks.peers.results import Results, median
from benchmarks.peers.tasks import TITLES

_PANELS = {
    "write": ("writing, rows a second", "rate"),
    "read": ("reading, rows a second", "rate"),
    "packed": ("RLlib's packed rows, rows a second", "rate"),
    "bytes": ("bytes a row (less is better)", "bytes_per_row"),
}
_COLOURS = {"rollbeam": "#1f77b4", "floor": "#c4c4c4"}
_PEER_COLOUR = "#e08a3c"


def _medians(results: Results, part: str, task: str, key: str) -> dict[str, float]:
    found = results.of(part)[task]
    medians = {name: median(found[name], key) for name in in_order(list(found))}
    if part != "bytes":
        return medians
    ours = {name: size for name, size in medians.items() if name.startswith("rollbeam")}
    return ours | {
        f"{side}/its best": min(size for name, size in medians.items() if name.startswith(side))
        for side in ("rllib", "minari")
    }


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 8), layout="constrained")
    heights = [len(_medians(results, part, "pong", key)) + 1 for part, (_, key) in _PANELS.items()]
    grid = figure.subplots(len(_PANELS), len(TITLES), sharey="row", height_ratios=heights)
    for row, (part, (title, key)) in zip(grid, _PANELS.items(), strict=True):
        for axes, task in zip(row, TITLES, strict=True):
            medians = _medians(results, part, task, key)
            colours = [_COLOURS.get(name.partition("/")[0], _PEER_COLOUR) for name in medians]
            bars = axes.barh([label(part, name) for name in medians], list(medians.values()), color=colours)
            axes.bar_label(bars, list(map(number, medians.values())), padding=3, fontsize="small")
            axes.set(xlim=(0, 1.3 * max(medians.values())), xticks=[])
            axes.set_title(f"{TITLES[task]}: {title}", loc="left", fontsize="small")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.tick_params(left=False)
        row[0].invert_yaxis()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
