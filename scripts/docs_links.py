"""A MkDocs hook. The pages' links are written for the repository, and this makes them work in the site too."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).resolve().parents[1]
_DOCS = _ROOT / "docs"
_PAGES_OUTSIDE_DOCS = {_ROOT / "README.md": "index.md", _ROOT / "CHANGELOG.md": "changelog.md"}
_RELATIVE_LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README, the changelog, and each config, example or notebook that a page links to."""
    pages = {path: path.name for path in _DOCS.glob("*.md")} | _PAGES_OUTSIDE_DOCS
    for page, name in pages.items():
        text = page.read_text(encoding="utf-8")
        text = _RELATIVE_LINK.sub(lambda link, page=page: _add_target(page, link[0], files, config), text)
        _put(files, File.generated(config, name, content=text))
    return files


def _add_target(page: Path, link: str, files: Files, config: MkDocsConfig) -> str:
    """Make sure that the site has what a link points to, and return its name there."""
    target = (page.parent / link).resolve()
    if not target.exists():
        raise PluginError(f"{page.name} links to {link}, which does not exist.")
    if target in _PAGES_OUTSIDE_DOCS:
        return _PAGES_OUTSIDE_DOCS[target]
    if target.is_relative_to(_DOCS):
        return str(target.relative_to(_DOCS))

    # As plain text, a browser shows the file, and MkDocs does not take it for a page.
    name = f"repository/{target.relative_to(_ROOT)}.txt"
    content = "\n".join(sorted(os.listdir(target))) if target.is_dir() else target.read_text(encoding="utf-8")
    _put(files, File.generated(config, name, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return name


def _put(files: Files, file: File) -> None:
    earlier = files.get_file_from_path(file.src_uri)
    if earlier is not None:
        files.remove(earlier)
    files.append(file)
