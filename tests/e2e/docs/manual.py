"""The README and the pages under docs/, split into examples."""

import re
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from tests.support.cli import PROJECT

PAGES = ["README.md", *sorted(path.relative_to(PROJECT).as_posix() for path in PROJECT.glob("docs/**/*.md"))]
SHELLS = ("sh", "bash", "shell")
CRON_JOB = re.compile(r"^((?:[\d*,/-]+ +){5})(\S.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block or a crontab."""

    page: str
    line: int  # Of the block's opening fence.
    kind: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}: {self.text.splitlines()[0]}"

    def matches(self, page, fragment):
        return page == self.page and fragment in self.text


def parse(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


@cache
def tokens(page):
    return parse((PROJECT / page).read_text())


def commands(text):
    """A command goes on after a backslash, and a synopsis on an indented line."""
    joined = re.sub(r" *\\\n *|\n +", " ", text)
    return [line for line in joined.splitlines() if line.strip() and not line.startswith("#")]


def split(page, fence):
    line, language, text = fence.map[0] + 1, fence.info.strip() or "text", fence.content
    if language in SHELLS:
        kinds = {each: "synopsis" if _is_synopsis(each) else "shell" for each in commands(text)}
        return [Example(page, line, kind, each) for each, kind in kinds.items()]
    if language == "crontab" or CRON_JOB.search(text):
        jobs = [each for each in commands(text) if not re.match(r"\w+=", each)]
        return [Example(page, line, "crontab", job) for job in jobs]
    return [Example(page, line, language, text)]


def _is_synopsis(command):
    return bool(re.match(r"rollbeam \w+ [A-Z]+(\.\.\.)?( |$)", command))


def examples(page):
    blocks = [token for token in tokens(page) if token.type in ("fence", "code_block")]
    return [each for block in blocks for each in split(page, block)]


def all_examples():
    return [each for page in PAGES for each in examples(page)]
