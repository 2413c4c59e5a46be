"""The folder and namespace that a page's examples share, and the running of one example there."""

import ast
import json
import re
import runpy
import subprocess
import sys
import tomllib

import apache_beam as beam
import yaml

import rollbeam as rb
from tests.e2e.docs.manual import CRON_JOB
from tests.e2e.docs.outcomes import check_command

# All that differs between an example and what is run. A page's set-up may put its own rules first.
REWRITES = [
    (r"\b(s3|gs|abfs|az)://", r"{folder}/\1/"),  # A bucket is a local folder,
    (r"""(?<=[ "'])/(data|exports|var)/""", r"{folder}/\1/"),  # and so is a place elsewhere on the disk.
    (r"(rollbeam train .*--steps) \d+", r"\1 2048"),
    (r"--episodes \d{5,}", "--episodes 100"),
    (r"--workers \d+", "--workers 1"),  # Each worker would import Beam.
]

# A real shell does the quoting, globs and redirections. Its PATH is empty, so it starts only `python -c`.
_SHELL = r"""
note() { printf '%s\0' "$@" >> "$CALLS"; printf '\n' >> "$CALLS"; }
rollbeam() { note rollbeam "$@"; }
python() { if [ "$1" = -c ]; then "$PYTHON" "$@"; else note python "$@"; fi; }
"""
_CRON_RANGES = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 7)]


def cron_command(job):
    match = CRON_JOB.fullmatch(job)
    assert match, "a crontab's line is five fields of time and a command"
    for field, (low, high) in zip(match[1].split(), _CRON_RANGES, strict=True):
        assert all(low <= int(number) <= high for number in re.findall(r"\d+", field)), field
    assert not re.search(r"(?<!\\)%", match[2]), "cron takes % for the end of the line"
    return match[2]


class Scratch:
    """After `run`, `text` is the example as it ran, `out` what it printed and `value` its result."""

    def __init__(self, folder, request, closing):
        self.folder, self.fixture, self.closing = folder, request.getfixturevalue, closing
        self.patch, self.cli = self.fixture("monkeypatch"), self.fixture("cli")
        self.names, self.rewrites, self.printed = {"__name__": "__main__"}, list(REWRITES), []
        self.text = self.out = self.value = None

    def rewritten(self, text):
        for pattern, replacement in self.rewrites:
            text = re.sub(pattern, replacement.replace("{folder}", str(self.folder)), text)
        return text

    def run(self, example):
        """Returns whether the outcome was checked, as that of many `rollbeam` commands is."""
        self.text, self.out, self.value = self.rewritten(example.text), "", None
        if example.kind in ("shell", "crontab"):
            calls = self.calls(cron_command(self.text) if example.kind == "crontab" else self.text)
            programs = {"rollbeam": self.rollbeam, "python": self.module}
            checked = [programs[program](*arguments) for program, *arguments in calls]
            return bool(checked) and all(checked)
        if example.kind == "python":
            capture = self.fixture("capfd")
            capture.readouterr()
            self.python("\n" * example.line + self.text, example.page)
            self.out = capture.readouterr().out
        else:
            parsers = {"json": json.loads, "yaml": yaml.safe_load, "toml": tomllib.loads, "text": str}
            self.value = parsers[example.kind](self.text)
        return False

    def calls(self, line):
        notes = self.folder / ".calls"
        notes.write_text("")
        variables = {"PATH": "/nowhere", "HOME": self.folder, "CALLS": notes, "PYTHON": sys.executable}
        done = subprocess.run(
            ["/bin/sh", "-ec", _SHELL + line], cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{done.stderr}If CI cannot run this, list it in not_run.py."
        return [call.split("\0") for call in notes.read_text().split("\0\n")[:-1]]

    def rollbeam(self, *arguments):
        result = self.cli(*arguments)
        assert result.status == 0, result.err
        self.out = result.out
        self.printed.append(result.out)
        return check_command(arguments, result.out)

    def module(self, flag, name, *arguments):
        assert flag == "-m", "only `python -c` and `python -m` are run"
        with self.patch.context() as patch:
            patch.setattr(sys, "argv", [name, *arguments])
            patch.delitem(sys.modules, name, raising=False)
            runpy.run_module(name, run_name="__main__")
        return False

    def give_episodes(self, dataset):
        """For an example that goes on from `episodes`. Its check runs `pipeline`."""
        self.pipeline = beam.Pipeline(runner="FnApiRunner", argv=[])
        self.names.update(rb=rb, episodes=self.pipeline | rb.ReadEpisodes(dataset))

    def python(self, source, filename):
        tree = ast.parse(source, filename)
        last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, filename, "exec"), self.names)
        if last:
            self.value = eval(compile(ast.Expression(last.value), filename, "eval"), self.names)
