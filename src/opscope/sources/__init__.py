"""From what the user names to one store."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from opscope.importers import read_trace
from opscope.tables.store import Store


def load_store(
    sources: Sequence[str | os.PathLike[str]],
    *,
    scheduler: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Store:
    store = Store()
    for source in map(Path, sources):
        for path in sorted(source.iterdir()) if source.is_dir() else [source]:
            store.add(read_trace(path))
    return store
