"""MkDocs hooks that copy into the site whatever a page links to outside docs/.

A link such as ``../notebooks/logic.ipynb`` then works both in the repository and in the site.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    linked = {
        ROOT / path for page in files.documentation_pages() for path in LINK.findall(page.content_string)
    }
    for folder in [path for path in linked if path.is_dir()]:
        inside = sorted(path for path in folder.iterdir() if path.is_file())
        listing = "".join(f"- [`{path.name}`]({path.name})\n" for path in inside)
        name = folder.relative_to(ROOT).as_posix()
        files.append(File.generated(config, f"repository/{name}/index.md", content=f"# {name}\n\n{listing}"))
        linked.update(inside)
    # A missing file is left out, so that MkDocs reports the link.
    for path in filter(Path.is_file, linked):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, f"repository/{name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    def inward(link: re.Match[str]) -> str:
        path = link[1].rstrip("/")
        return f"](repository/{path}{'/index.md' if (ROOT / path).is_dir() else ''}"

    return LINK.sub(inward, markdown)
