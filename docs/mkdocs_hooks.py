"""Lays the site out like the repository, so that the same links work there and on a Git host."""

import pkgutil
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SOURCES = ["*.md", "docs/*.md", "docs/images/*", "notebooks/*.ipynb", "tests/backend/host.py"]
TOPICS = [x.name for x in pkgutil.iter_modules([str(ROOT / "jsoftmin")]) if x.name[0] != "_"]
REFERENCE = {f"reference/{x}.md": x for x in ["jsoftmin", *(f"jsoftmin.{x}" for x in TOPICS)]}


def on_config(config: MkDocsConfig) -> None:
    """Lists each public module in the last section of the navigation."""
    config.nav[-1]["Reference"] += [{module: page} for page, module in REFERENCE.items()]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The theme's files, the sources under their paths in the repository, and the reference."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    sources = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for pattern in SOURCES
        for path in ROOT.glob(pattern)
    ]
    reference = [File.generated(config, page, content=f"::: {x}") for page, x in REFERENCE.items()]
    return Files(theme + sources + reference)
