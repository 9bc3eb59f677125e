"""The image files of a `data` folder."""

import os
from collections.abc import Iterator

_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def image_files(folder: str) -> Iterator[str]:
    """In subfolders too, in order of name. Hidden files, such as those that macOS adds, are left out."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_ENDINGS) and not name.startswith("."):
                yield os.path.join(parent, name)
