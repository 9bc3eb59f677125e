"""Rows by their key. A mask for each key is too slow where a server has a thread for each request."""

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.intervals import Times

Rows = NDArray[np.intp]


def rows_by(key: Times) -> dict[int, Rows]:
    """Keys and rows are both in ascending order."""
    order = np.argsort(key, kind="stable")
    values, first = np.unique(key[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, first[1:]), strict=False))
