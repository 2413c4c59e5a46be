"""The stored figures as tables, for the terminal and for docs/benchmarks.md."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers import chart, tables
from benchmarks.peers.labels import in_order, label, number
from benchmarks.peers.meter import Sample
from benchmarks.peers.results import Results, figures, median
from benchmarks.peers.targets import targets
from benchmarks.peers.tasks import TITLES
from tests.support.peers import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGE = "benchmarks.md"
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TITLES = TITLES | tables.TITLES
_HEADINGS = {
    "rows": "Rows",
    "rate": "Rows/s (range)",
    "seconds": "Seconds (range)",
    "cpu": "CPU s",
    "peak": "Peak MB",
    "held": "MB before",
    "startup": "Start-up s",
    "fixed": "Fixed s",
    "bytes_per_row": "Bytes a row",
}
_IN_PROCESS = ("rows", "rate", "cpu", "peak", "held", "startup")
_COLUMNS = {
    "write": (*_IN_PROCESS, "fixed", "bytes_per_row"),
    "record": (*_IN_PROCESS, "fixed"),
    "live": _IN_PROCESS,
    "read": (*_IN_PROCESS, "fixed"),
    "packed": (*_IN_PROCESS, "fixed"),
    "convert": (*_IN_PROCESS, "fixed"),
    "estimators": ("rows", "seconds", "cpu", "peak", "held", "startup"),
    "workers": ("rows", "seconds", "cpu", "peak"),
    "growth": ("rows", "seconds", "cpu", "peak"),
    "startup": ("seconds", "cpu", "peak"),
}


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def _cell(samples: list[Sample], key: str) -> str:
    middle = median(samples, key)
    if key in ("rate", "seconds"):
        found = figures(samples, key)
        return f"{number(middle)} ({number(min(found))} to {number(max(found))})"
    if key in ("peak", "held"):
        return number(middle / 1e6)
    return f"{middle:,.0f}" if key == "rows" else number(middle)


def _by_task(results: Results, part: str, key: str) -> str:
    """One figure, with a row for each contender and a column for each task."""
    cases = results.of(part)
    names = in_order(list({name: None for case in cases.values() for name in case}))
    rows = [
        [label(part, name), *(_cell(case[name], key) if name in case else "" for case in cases.values())]
        for name in names
    ]
    return _table([_HEADINGS[key], *(_TITLES[task] for task in cases)], rows)


def _by_run(results: Results, part: str, keys: Sequence[str]) -> str:
    cases = results.of(part)
    rows = [
        [_TITLES.get(case, case), label(part, name), *(_cell(found[name], key) for key in keys)]
        for case, found in cases.items()
        for name in in_order(list(found))
    ]
    return _table(["Case", "Contender", *(_HEADINGS[key] for key in keys)], rows)


def _terminal_table(results: Results, part: str) -> str:
    if part == "bytes":
        return _by_task(results, part, "bytes_per_row")
    return _by_run(results, part, _COLUMNS[part])


def _page_table(results: Results, part: str) -> str:
    if part == "bytes":
        return _by_task(results, part, "bytes_per_row")
    if "rate" in _COLUMNS[part]:
        return _by_task(results, part, "rate")
    return _by_run(results, part, ("seconds", "peak"))


def _target_table(results: Results, parts: Sequence[str]) -> str:
    rows = [
        [
            each.part,
            each.measure,
            each.case,
            f"{each.relation} {each.bound:g}",
            *("" if value is None else number(value) for value in (each.measured, each.by_cpu)),
            each.verdict,
        ]
        for each in targets(results)
        if each.part in parts
    ]
    return _table(["Part", "Measure", "Case", "Target", "Measured", "In CPU time", "Result"], rows)


def _machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores ({processor}) with "
        f"{memory / 2**30:.0f} GiB of memory and a local disk, using Python {platform.python_version()}, "
        f"Beam {version('apache-beam')} and pyarrow {version('pyarrow')}.\n"
    )


def show(results: Results, parts: Sequence[str]) -> None:
    for part in filter(results.of, parts):
        print(f"\n{part}\n{_terminal_table(results, part)}", end="")
    print(f"\ntargets\n{_target_table(results, parts)}")


def publish(results: Results, folder: Path) -> None:
    """Writes the page, with every block of figures renewed, and its chart into `folder`."""
    if missing := {each.part: None for each in targets(results) if each.measured is None}:
        raise SystemExit(f"{PAGE} is unchanged, as figures are missing. Run these parts: {' '.join(missing)}")
    special = {
        "machine": _machine(),
        "chart": "![Rates and sizes of Rollbeam, its peers and bare pyarrow](images/benchmarks.png)\n",
    }

    def filled(block: re.Match[str]) -> str:
        return f"{block[1]}\n{special.get(block[2]) or _page_table(results, block[2])}\n{block[3]}"

    chart.draw(results, folder / "images" / "benchmarks.png")
    (folder / PAGE).write_text(_BLOCK.sub(filled, (DOCS / PAGE).read_text()))
    print(f"Wrote {folder / PAGE} and its chart.")
