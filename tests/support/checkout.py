"""Where the repository is."""

import shutil
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SOURCE_FOLDERS = ("gpufleet", "coordinator", "edge_agent", "bus", "schemas")


def copy_source(to):
    """All that a build needs, committed or not. The links in gpufleet/ stay links."""
    ignore = shutil.ignore_patterns("__pycache__")
    for folder in SOURCE_FOLDERS:
        shutil.copytree(CHECKOUT / folder, Path(to, folder), symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, to)
