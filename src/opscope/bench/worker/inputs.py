"""The batches that a case is fed. They are made beforehand, so that loading them is never timed."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.bench.case import Case
from opscope.bench.images import image_files
from opscope.errors import OpscopeError, notice

_MOST_BYTES = 64 << 20  # of decoded images; they count towards the case's memory


def batches(case: Case, shape: tuple[int, ...]) -> list[NDArray[np.float32]]:
    """Batches of this shape, to be used in turn."""
    if case.data == "random":
        return [np.random.default_rng(0).standard_normal(shape, np.float32)]
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise OpscopeError(f"it takes {list(shape[1:])}, which is no image. Set data to 'random'.")
    most = max(1, min(case.iteration, _MOST_BYTES // (4 * math.prod(shape)))) * shape[0]
    decoded = (_decode(path, *shape[1:]) for path in image_files(case.data))
    images = list(itertools.islice((image for image in decoded if image is not None), most))
    if not images:
        raise OpscopeError(f"none of the images in {case.data} can be decoded. Check the files.")
    endless = itertools.cycle(images)
    return [np.stack(list(itertools.islice(endless, shape[0]))) for _ in range(0, len(images), shape[0])]


def _decode(path: str, channels: int, height: int, width: int) -> NDArray[Any] | None:
    """Scaled, cut to the middle, and with values from -1 to 1."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            fitted = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), (width, height))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        notice(f"skipped {path}: {error}")
        return None
    pixels = np.asarray(fitted, np.float32).reshape(height, width, channels)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) / np.float32(127.5) - 1)
