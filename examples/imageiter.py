"""Profile decoding and augmenting JPEG files in DataLoader workers."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

from opscope import profiler

STAGES = profiler.Domain("imageiter")


class Jpegs(Dataset):
    def __init__(self, files: list[Path], size: int) -> None:
        self.files = files
        self.augment = v2.Compose(
            [
                v2.RandomResizedCrop(size),
                v2.RandomHorizontalFlip(),
                v2.PILToTensor(),
                v2.ToDtype(torch.float32, scale=True),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        with STAGES.new_task("decode"), Image.open(self.files[index]) as file:
            image = file.convert("RGB")
        with STAGES.new_task("augment"):
            return self.augment(image)


def write_jpegs(folder: Path, count: int) -> list[Path]:
    """Smooth colours with a little grain, which cost about as much to decode as a photograph."""
    random = np.random.default_rng(0)
    files = [folder / f"{number}.jpg" for number in range(count)]
    for file in files:
        patches = Image.fromarray(random.integers(240, size=(12, 16, 3), dtype=np.uint8))
        smooth = np.asarray(patches.resize((500, 375), Image.Resampling.BILINEAR))
        Image.fromarray(smooth + random.integers(16, size=smooth.shape, dtype=np.uint8)).save(
            file, quality=90
        )
    return files


def profile_loading(files: list[Path], args: argparse.Namespace) -> None:
    dataset = Jpegs(files, args.image_size)
    sampler = RandomSampler(dataset, num_samples=args.num_batch * args.batch_size)
    loader = DataLoader(dataset, args.batch_size, sampler=sampler, num_workers=args.num_worker)

    # The workers start inside the recording, so their events are in the trace too.
    profiler.set_config(profile_all=True, filename=args.profile_filename)
    profiler.set_state("run")
    began = time.perf_counter()
    images = sum(len(batch) for batch in loader)
    seconds = time.perf_counter() - began
    profiler.set_state("stop")
    profiler.dump()
    print(f"{images / seconds:.1f} images/sec ({images} images). The trace is {args.profile_filename}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder of JPEG files; by default some are made up")
    parser.add_argument("--num-batch", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--num-worker", "-j", type=int, default=min(4, len(os.sched_getaffinity(0))))
    parser.add_argument("--profile_filename", default="profile_imageiter.json")
    args = parser.parse_args()
    if min(args.num_batch, args.batch_size, args.image_size) < 1 or args.num_worker < 0:
        parser.error("the counts and sizes must be at least 1, and --num-worker at least 0")

    if args.data_dir is None:
        with tempfile.TemporaryDirectory() as folder:
            profile_loading(write_jpegs(Path(folder), args.batch_size), args)
        return
    files = sorted(path for path in args.data_dir.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        parser.error(f"there are no JPEG files in {args.data_dir}")
    profile_loading(files, args)


if __name__ == "__main__":
    main()
