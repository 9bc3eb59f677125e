"""No framework at all."""

import numpy as np


def solve(size, seed):
    matrix = np.random.default_rng(seed).random((size, size))
    return np.sort(matrix, axis=None)[size]


print([solve(1500, seed) for seed in range(8)])
