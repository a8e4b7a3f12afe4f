"""MkDocs hooks that copy into the site whatever a page links to outside docs/.

A link such as ``../notebooks/logic.ipynb`` then works both in the repository and in the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"\]\((?!https?:)([^)#]+)")


def _target(page: File, link: str) -> Path:
    """What a page's link names in the repository."""
    base = ROOT if page.src_uri.startswith("repository/") else DOCS
    return ((base / page.src_uri.removeprefix("repository/")).parent / link).resolve()


def _in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}{'/index.md' if path.is_dir() else ''}"


def _copy(path: Path, config: MkDocsConfig) -> File:
    if path.is_file():
        return File.generated(config, _in_site(path), abs_src_path=str(path))
    inside = sorted(each.name for each in path.iterdir() if each.is_file())
    listing = "".join(f"- [`{name}`]({name})\n" for name in inside)
    title = path.relative_to(ROOT).as_posix()
    return File.generated(config, _in_site(path), content=f"# {title}\n\n{listing}")


def on_files(files: Files, config: MkDocsConfig) -> None:
    unread = list(files.documentation_pages())
    while unread:
        page = unread.pop()
        for link in LINK.findall(page.content_string):
            path = _target(page, link)
            # A missing file is left out, so that MkDocs reports the link.
            if path.exists() and _in_site(path) not in files.src_uris:
                copy = _copy(path, config)
                files.append(copy)
                if copy.is_documentation_page():
                    unread.append(copy)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder = posixpath.dirname(page.file.src_uri) or "."

    def inward(link: re.Match[str]) -> str:
        path = _target(page.file, link[1])
        return f"]({posixpath.relpath(_in_site(path), folder)}" if path.exists() else link[0]

    return LINK.sub(inward, markdown)
