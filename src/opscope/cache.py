"""Where opscope keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(purpose: str) -> Path:
    """The folder for one purpose, which may not exist yet and may not be writable."""
    chosen = os.environ.get("OPSCOPE_CACHE_DIR")
    if chosen:
        return Path(chosen).absolute() / purpose
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opscope" / purpose
