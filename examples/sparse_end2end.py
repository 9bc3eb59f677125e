"""Sparse linear classification from a LibSVM file, with I/O, compute and communication timed apart.

On several ranks: torchrun --nproc-per-node=2 sparse_end2end.py --kvstore dist_sync --profiler 1
"""

import argparse
import contextlib
import itertools
import logging
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import libsvm
import torch
from torch import distributed, nn

from opscope import profiler

DATASETS = {  # the file, and its number of features
    "avazu": ("avazu-app.t", 1_000_001),
    "kdda": ("kdda.t", 20_216_831),
    "criteo": ("criteo.t", 8_388_621),
}
PARTS = ("io", "compute", "communication")
LEARNING_RATE, CLIP, MADE_UP_BATCHES = 0.1, 5, 20
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
log = logging.getLogger("sparse_end2end")


class Trainer:
    def __init__(self, args: argparse.Namespace, path: Path, features: int) -> None:
        self.args, self.path = args, path
        self.device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % args.num_gpu}" if args.num_gpu else "cpu"
        # A bag of embeddings is the product of a CSR matrix and the weights, with a row-sparse gradient.
        weights = torch.zeros(features, args.output_dim, device=self.device)
        self.model = nn.EmbeddingBag.from_pretrained(
            weights, freeze=False, mode="sum", sparse=True, include_last_offset=True
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=LEARNING_RATE)
        self.domain = profiler.Domain("sparse_end2end")
        self.seconds: Counter[str] = Counter()

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        with self.domain.new_task(name):
            yield
            if self.args.num_gpu:
                torch.cuda.synchronize(self.device)
        self.seconds[name] += time.perf_counter() - began

    def batches(self) -> Iterator[libsvm.Batch]:
        source = libsvm.read_batches(self.path, self.args.batch_size, RANK, RANKS)
        if self.args.dummy_iter or self.args.measure_only in ("compute", "communication"):
            rows = itertools.islice(
                libsvm.rows_of(self.path), self.args.num_batch * self.args.batch_size * RANKS
            )
            count = sum(1 for _ in rows) // (self.args.batch_size * RANKS)
            source = itertools.repeat(next(source, None), count)
        return itertools.islice(source, self.args.num_batch)

    def epoch(self, number: int) -> float:
        only, source = self.args.measure_only, self.batches()
        self.seconds.clear()
        right = seen = 0
        began = time.perf_counter()
        while True:
            with self.part("io"):
                batch = next(source, None)
            if batch is None:
                break
            seen += len(batch.labels)
            if only != "io":
                right += self.step(self.checked(batch))
        seconds = time.perf_counter() - began
        if not seen:
            raise SystemExit(f"{self.path} has fewer rows than one batch for each rank. Lower --batch-size.")
        if only in (None, "compute") and not self.args.dummy_metric:
            log.info("epoch %d: accuracy = %.4f", number, right / seen)
        parts = ", ".join(f"{name} {self.seconds[name]:.4f}" for name in PARTS)
        log.info("epoch %d: time cost = %.4f s (%s)", number, seconds, parts)
        return seconds

    def checked(self, batch: libsvm.Batch) -> libsvm.Batch:
        if batch.labels.max() >= self.args.output_dim:
            raise SystemExit(f"{self.path} has the label {batch.labels.max()}. Raise --output-dim above it.")
        if ((batch.columns < 0) | (batch.columns >= self.model.num_embeddings)).any():
            raise SystemExit(f"{self.path} has a feature outside 0 to {self.model.num_embeddings - 1}.")
        return libsvm.Batch(*(tensor.to(self.device) for tensor in batch))

    def step(self, batch: libsvm.Batch) -> int:
        """Returns how many of the rows it got right."""
        only, weight = self.args.measure_only, self.model.weight
        right = 0
        # When only communication is measured, one gradient is sent again and again.
        if only != "communication" or weight.grad is None:
            with self.part("compute"):
                self.optimizer.zero_grad()
                scores = self.model(batch.columns, batch.row_starts, batch.values)
                nn.functional.cross_entropy(scores, batch.labels).backward()
                if not self.args.dummy_metric:
                    right = int((scores.argmax(1) == batch.labels).sum())
        gradient = weight.grad
        if RANKS > 1 and only != "compute" and not self.args.omit_row_sparse_push:
            with self.part("communication"):
                gradient = gradient / RANKS
                distributed.all_reduce(gradient)  # only the rows that some rank touched travel
        if only != "communication":
            with self.part("compute"):
                weight.grad = gradient.coalesce()
                weight.grad.values().clamp_(-CLIP, CLIP)
                self.optimizer.step()
        return right


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--profiler", type=int, default=0, help="1 writes a trace for each rank")
    add("--dataset", default="avazu", help=f"{', '.join(DATASETS)} or the path of a LibSVM file")
    add("--data-dir", type=Path, default="data", help="where those are; one that is missing is made up")
    add("--num-epoch", type=int, default=1)
    add("--batch-size", type=int, default=512, help="on each rank")
    add("--num-batch", type=int, default=99999999, help="the most in an epoch")
    add("--output-dim", type=int, default=4, help="the number of classes")
    add("--kvstore", choices=["local", "device", "dist_sync"], help="dist_sync is the default under torchrun")
    add("--num-gpu", type=int, default=0, help="on each host; a rank uses one")
    add("--dummy-iter", type=int, default=0, help="1 repeats the first batch")
    add("--dummy-metric", type=int, default=0, help="1 computes no accuracy")
    add("--measure-only", choices=PARTS)
    add("--omit-row-sparse-push", action="store_true", help="do not exchange gradients")
    add("--sparse-log-level", type=str.upper, default="DEBUG", choices=["DEBUG", "INFO", "WARNING", "ERROR"])
    add("--enable-logging-for", default="0", help="a comma list of ranks")
    args = parser.parse_args()
    if min(args.num_epoch, args.batch_size, args.num_batch, args.output_dim) < 1:
        parser.error("the counts and sizes must be at least 1")
    if args.dataset not in DATASETS and not os.path.isfile(args.dataset):
        parser.error(f"--dataset is {', '.join(DATASETS)} or a file, and there is no file {args.dataset}")
    if RANKS > 1 and args.kvstore in ("local", "device"):
        parser.error("several ranks need --kvstore dist_sync")
    if RANKS == 1 and args.measure_only == "communication":
        parser.error("there is no communication on one rank. Start several with torchrun")
    if not 0 <= args.num_gpu <= torch.cuda.device_count():
        parser.error(f"--num-gpu is {args.num_gpu}, and PyTorch sees {torch.cuda.device_count()} GPUs")
    return args


def find_data(args: argparse.Namespace, scratch: Path) -> tuple[Path, int]:
    if args.dataset not in DATASETS:
        return Path(args.dataset), libsvm.count_features(Path(args.dataset))
    name, features = DATASETS[args.dataset]
    if (args.data_dir / name).is_file():
        return args.data_dir / name, features
    log.warning("There is no %s, so the rows are made up.", args.data_dir / name)
    rows = min(args.num_batch, MADE_UP_BATCHES) * args.batch_size * RANKS
    libsvm.write_made_up(scratch / name, rows, features, args.output_dim)
    return scratch / name, features


def train(args: argparse.Namespace, scratch: Path) -> None:
    trainer = Trainer(args, *find_data(args, scratch))
    device = f"gpu{args.num_gpu}" if args.num_gpu else "cpu"
    trace = (
        f"{f'rank{RANK}_' if RANKS > 1 else ''}profile_{Path(args.dataset).stem}_{device}"
        f"_nworker{RANKS}_batchsize{args.batch_size}_outdim{args.output_dim}.json"
    )
    if args.profiler:
        profiler.set_config(profile_all=True, filename=trace)
        profiler.set_state("run")
    seconds = [trainer.epoch(number) for number in range(args.num_epoch)]
    if args.profiler:
        profiler.set_state("stop")
        profiler.dump()
        log.info("The trace is %s", trace)
    if seconds[1:]:
        log.info("mean time cost without epoch 0 = %.4f s", statistics.mean(seconds[1:]))


def main() -> None:
    args = parse_arguments()
    speaks = str(RANK) in args.enable_logging_for.replace(",", " ").split()
    logging.basicConfig(format=f"%(asctime)s rank {RANK} %(message)s")
    log.setLevel(args.sparse_log_level if speaks else "ERROR")
    if RANKS > 1:
        distributed.init_process_group("gloo")  # NCCL does not reduce sparse tensors
    with tempfile.TemporaryDirectory() as scratch:
        train(args, Path(scratch))
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
