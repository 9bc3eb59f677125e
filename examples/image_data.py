"""The datasets of image_classification.py. None is downloaded."""

import argparse
import gzip
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

FOLDER_DATASETS = ("folder", "imagenet", "caltech101")
DUMMY_BATCHES, DUMMY_PATTERNS = 100, 10
VALIDATION_EVERY = 5  # of the images in a folder that has no `val` part
AS_FLOATS = [
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


class Data(NamedTuple):
    train: Dataset
    validation: Dataset
    classes: int


class Dummy(Dataset):
    """Noise on a colour that tells the class, so that there is something to learn."""

    def __init__(self, length: int, size: int, seed: int) -> None:
        self.length, self.size, self.seed = length, size, seed
        self.colours = torch.randn(DUMMY_PATTERNS, 3, 1, 1, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % DUMMY_PATTERNS
        noise = torch.rand(
            3, self.size, self.size, generator=torch.Generator().manual_seed(self.seed + index)
        )
        return noise + self.colours[label], label


class Arrays(Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray, transforms: list[v2.Transform]) -> None:
        self.images = torch.tensor(images).expand(-1, 3, -1, -1)
        self.labels = labels.tolist()
        self.transform = v2.Compose([*transforms, *AS_FLOATS])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[index]), self.labels[index]


def load(args: argparse.Namespace, ranks: int) -> Data:
    name, root = args.dataset.lower().replace("-", ""), Path(args.data_dir or "data").expanduser()
    is_inception = "inception" in args.model.lower()
    size = args.image_size or (299 if is_inception else 32 if name in ("mnist", "cifar10") else 224)
    if name == "dummy":
        length = (args.num_batch or DUMMY_BATCHES) * args.batch_size * ranks
        return Data(Dummy(length, size, 0), Dummy(max(length // 10, args.batch_size), size, length), 1000)
    if name == "mnist":
        return Data(*(Arrays(*read_mnist(root, part), [v2.Resize(size)]) for part in ("train", "t10k")), 10)
    if name == "cifar10":
        augment = [v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip()]
        train = Arrays(*read_cifar(root, "data_batch_?"), [*augment, v2.Resize(size)])
        return Data(train, Arrays(*read_cifar(root, "test_batch"), [v2.Resize(size)]), 10)
    return read_folder(root if name in FOLDER_DATASETS else Path(args.dataset), size)


def find(root: Path, *patterns: str) -> list[Path]:
    """The files that match the first pattern that any match, from one folder under `root`."""
    for pattern in patterns:
        if files := sorted(path for path in root.rglob(pattern) if path.is_file()):
            return [path for path in files if path.parent == files[0].parent]
    raise SystemExit(f"There is no {' or '.join(patterns)} under {root}. Name its folder with --data-dir.")


def read_mnist(root: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        path = find(root, f"{part}-{kind}*-ubyte", f"{part}-{kind}*-ubyte.gz")[0]
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images", 16).reshape(-1, 1, 28, 28), read("labels", 8)


def read_cifar(root: Path, pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """The binary version, which MXNet keeps, or the Python version, which torchvision keeps."""

    def read(path: Path) -> np.ndarray:
        if path.suffix == ".bin":
            return np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        batch = pickle.loads(path.read_bytes(), encoding="latin1")
        return np.column_stack([np.uint8(batch["labels"]), batch["data"]])

    rows = np.concatenate([read(path) for path in find(root, f"{pattern}.bin", pattern)])
    return rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0]


def read_folder(root: Path, size: int) -> Data:
    """A folder for each class, either directly in `root` or in its `train` and `val`."""
    augment = v2.Compose(
        [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.PILToTensor(), *AS_FLOATS]
    )
    centre = v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), v2.PILToTensor(), *AS_FLOATS])
    train_root = root / "train" if (root / "train").is_dir() and (root / "val").is_dir() else root
    try:
        train = ImageFolder(train_root, augment)
        validation = ImageFolder(root if train_root == root else root / "val", centre)
    except OSError as error:
        names = ", ".join(["dummy", "mnist", "cifar10", *FOLDER_DATASETS])
        raise SystemExit(f"--dataset is {names}, or a folder with a folder for each class. {error}") from None
    classes = len(train.classes)
    if validation.classes != train.classes:
        raise SystemExit(f"{root}/train and {root}/val must have the same classes.")
    if train_root == root:
        train = Subset(train, [index for index in range(len(train)) if index % VALIDATION_EVERY])
        validation = Subset(validation, range(0, len(validation), VALIDATION_EVERY))
    return Data(train, validation, classes)
