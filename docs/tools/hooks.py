"""MkDocs hooks that add to the site the files outside docs/ that its pages link to."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

PROJECT = Path(__file__).parents[2]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
RELATIVE_LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def _place(path: str) -> str:
    """Where a file of the repository is in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return TOP_PAGES.get(path, f"source/{path}.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked: set[str] = set()

    def relinked(page: str) -> str:
        def in_site(link: re.Match[str]) -> str:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[0]))
            linked.add(target)
            return posixpath.relpath(_place(target), posixpath.dirname(_place(page)) or ".")

        return RELATIVE_LINK.sub(in_site, (PROJECT / page).read_text(encoding="utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(f"docs/{file.src_uri}")
    for page, place in TOP_PAGES.items():
        files.append(File.generated(config, place, content=relinked(page)))
    for path in sorted(linked):
        # A link to anything but a file stays broken, and so fails the strict build.
        if _place(path).startswith("source/") and (PROJECT / path).is_file():
            listing = f"# `{path}`\n\n``````\n{(PROJECT / path).read_text(encoding='utf-8')}``````\n"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _place(path), content=listing, inclusion=hidden))
    return files
