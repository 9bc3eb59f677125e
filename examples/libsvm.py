"""LibSVM files for sparse_end2end.py: a label, then INDEX:VALUE for each feature that is not zero."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Batch(NamedTuple):
    """A matrix in CSR form, and a label for each row."""

    columns: torch.Tensor
    row_starts: torch.Tensor
    values: torch.Tensor
    labels: torch.Tensor


def rows_of(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from filter(None, (line.partition("#")[0].strip() for line in file))


def parse(rows: list[str]) -> Batch:
    columns, row_starts, values, labels = [], [0], [], []
    for row in rows:
        label, *features = row.split()
        try:
            labels.append(max(0, int(float(label))))  # two classes are often -1 and +1
            for feature in features:
                column, value = feature.split(":")
                columns.append(int(column))
                values.append(float(value))
        except (ValueError, OverflowError):
            raise SystemExit(f"This is no LibSVM row (LABEL INDEX:VALUE ...): {row[:80]!r}") from None
        row_starts.append(len(columns))
    return Batch(torch.tensor(columns, dtype=torch.int64), *map(torch.tensor, (row_starts, values, labels)))


def read_batches(path: Path, batch_size: int, rank: int, ranks: int) -> Iterator[Batch]:
    """This rank's share. A last round that is not full is left out, so that every rank gets as many."""
    rows = rows_of(path)
    while len(shared := list(itertools.islice(rows, batch_size * ranks))) == batch_size * ranks:
        yield parse(shared[rank::ranks])


def count_features(path: Path) -> int:
    return 1 + max((int(parse([row]).columns.numpy().max(initial=0)) for row in rows_of(path)), default=0)


def write_made_up(path: Path, rows: int, features: int, classes: int) -> None:
    """Like click data: one common feature, which here gives the class away, and many rare ones."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for label in random.integers(classes, size=rows):
            columns = np.unique([label + 1, *random.integers(classes + 1, features, size=14)])
            print(label, *(f"{column}:1" for column in columns), file=file)
