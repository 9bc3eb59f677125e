"""Train a torchvision network with momentum SGD, and validate it after each epoch.

With DDP: torchrun --nproc-per-node=2 image_classification.py --model resnet18 --kvstore dist_sync
"""

import argparse
import itertools
import logging
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import image_data
import image_models
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

import opscope
from opscope import profiler

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
log = logging.getLogger("image_classification")


class Accuracy:
    def __init__(self, device: str) -> None:
        self.counts = torch.zeros(3, dtype=torch.int64, device=device)  # right, in the top five, seen

    def update(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        hits = scores.detach().topk(min(5, scores.shape[1])).indices == labels[:, None]
        self.counts += torch.stack(
            [hits[:, 0].sum(), hits.sum(), hits.new_tensor(len(hits), dtype=torch.int64)]
        )

    def of_all_ranks(self) -> "Accuracy":
        if RANKS > 1:
            distributed.all_reduce(self.counts)
        return self

    @property
    def top_1(self) -> float:
        return float(self.counts[0] / self.counts[2])

    def __str__(self) -> str:
        return f"accuracy={self.top_1:f}, top_k_accuracy_5={self.counts[1] / self.counts[2]:f}"


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.device = args, args.device
        data = image_data.load(args, RANKS)
        self.sampler = DistributedSampler(data.train, RANKS, RANK, seed=args.seed, drop_last=True)
        loading = {"batch_size": args.batch_size, "num_workers": args.num_worker}
        self.train_data = DataLoader(data.train, sampler=self.sampler, drop_last=True, **loading)
        self.validation_data = DataLoader(
            data.validation, sampler=range(RANK, len(data.validation), RANKS), **loading
        )
        if not len(self.train_data):
            raise SystemExit("There are fewer images than one batch for each rank. Lower --batch-size.")

        self.model = image_models.build(args, data.classes).to(self.device)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), args.lr, args.momentum, weight_decay=args.wd
        )
        kind, dtype = torch.device(self.device).type, getattr(torch, args.dtype)
        self.autocast = torch.autocast(kind, dtype, enabled=dtype != torch.float32)
        self.scaler = torch.amp.GradScaler(kind, enabled=dtype == torch.float16)
        self.first_epoch, self.best = 0, -1.0
        if args.resume:
            self.resume(args.resume)
        if args.start_epoch is not None:
            self.first_epoch = args.start_epoch
        if self.first_epoch >= args.epochs:
            raise SystemExit(f"Training would start at epoch {self.first_epoch}. Raise --epochs above that.")

        example = torch.zeros(args.batch_size, *data.validation[0][0].shape, device=self.device)
        self.train_net, self.validation_net = image_models.in_mode(self.model, args.mode, example)
        if RANKS > 1:
            self.train_net = nn.parallel.DistributedDataParallel(self.train_net)

    def fit(self) -> None:
        seconds = []
        for epoch in range(self.first_epoch, self.args.epochs):
            began = time.perf_counter()
            log.info("[Epoch %d] training: %s", epoch, self.train(epoch))
            seconds.append(time.perf_counter() - began)
            log.info("[Epoch %d] time cost: %f", epoch, seconds[-1])
            accuracy = self.validate()
            log.info("[Epoch %d] validation: %s", epoch, accuracy)
            if RANK == 0:
                self.save(epoch, accuracy.top_1)
        # The first epoch also pays for warming up and compiling.
        if RANK == 0 and seconds[1:]:
            print(f"Average epoch time: {statistics.mean(seconds[1:]):f}")

    def train(self, epoch: int) -> Accuracy:
        args, accuracy = self.args, Accuracy(self.device)
        rate = args.lr * args.lr_factor ** sum(epoch >= step for step in args.lr_steps)
        self.optimizer.param_groups[0]["lr"] = rate
        log.info("[Epoch %d] learning rate: %g", epoch, rate)
        self.sampler.set_epoch(epoch)
        self.model.train()
        since = time.perf_counter()
        for index, (images, labels) in enumerate(itertools.islice(self.train_data, args.num_batch)):
            images, labels = images.to(self.device), labels.to(self.device)
            self.optimizer.zero_grad()
            with self.autocast:
                scores = self.train_net(images)
                loss = nn.functional.cross_entropy(scores, labels)
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            accuracy.update(scores, labels)
            if args.log_interval and (index + 1) % args.log_interval == 0:
                so_far = str(accuracy)  # this waits for the device
                speed = args.log_interval * args.batch_size * RANKS / (time.perf_counter() - since)
                log.info("Epoch[%d] Batch [%d]\tSpeed: %f samples/sec\t%s", epoch, index, speed, so_far)
                since = time.perf_counter()
        return accuracy.of_all_ranks()

    @torch.no_grad()
    def validate(self) -> Accuracy:
        accuracy = Accuracy(self.device)
        self.model.eval()
        for images, labels in itertools.islice(self.validation_data, self.args.num_batch):
            # A graph takes one shape only, so a short last batch is filled up.
            full = nn.functional.pad(images, [0] * 7 + [self.args.batch_size - len(images)])
            with self.autocast:
                scores = self.validation_net(full.to(self.device))
            accuracy.update(scores[: len(labels)], labels.to(self.device))
        return accuracy.of_all_ranks()

    def save(self, epoch: int, accuracy: float) -> None:
        args = self.args
        if not args.save_frequency:
            return
        names = (
            [f"{args.model}_{epoch}_acc_{accuracy:.4f}.pt"] if (epoch + 1) % args.save_frequency == 0 else []
        )
        if accuracy > self.best:
            self.best = accuracy
            names.append(f"{args.model}_best.pt")
        state = {name: getattr(self, name).state_dict() for name in ("model", "optimizer")}
        args.prefix.mkdir(parents=True, exist_ok=True)
        for path in (args.prefix / name for name in names):
            log.info("[Epoch %d] Saving checkpoint to %s with Accuracy: %.4f", epoch, path, accuracy)
            torch.save(state | {"epoch": epoch, "best": self.best}, f"{path}.partial")
            os.replace(f"{path}.partial", path)

    def resume(self, path: str) -> None:
        try:
            state = torch.load(path, map_location=self.device)
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        except Exception as error:
            raise SystemExit(f"{path} is no checkpoint of this model: {str(error)[:200]}") from None
        self.optimizer.param_groups[0].update(momentum=self.args.momentum, weight_decay=self.args.wd)
        self.first_epoch, self.best = state["epoch"] + 1, state["best"]


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.replace(",", " ").split()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="a torchvision name, such as resnet18")
    add("--mode", type=str.lower, default="imperative", choices=["imperative", "hybrid", "symbolic"])
    add("--dataset", default="dummy", help="dummy, mnist, cifar10, or a folder with a folder for each class")
    add("--data-dir", default="", help="where mnist, cifar10, imagenet or caltech101 is; ./data by default")
    add("--image-size", type=int, help="224 by default, 32 for mnist and cifar10, 299 for inception")
    add("--num-worker", "-j", type=int, default=min(4, len(os.sched_getaffinity(0))))
    add("--batch-size", type=int, default=32, help="on each rank")
    add("--num-batch", type=int, help="the most in an epoch")
    add("--epochs", type=int, default=120)
    add("--lr", type=float, default=0.1)
    add("--lr-factor", type=float, default=0.1)
    add("--lr-steps", type=numbers, default="30,60,90", help="the epochs at which that factor is applied")
    add("--momentum", type=float, default=0.9)
    add("--wd", type=float, default=0.0001, help="weight decay")
    add("--seed", type=int, default=123)
    add("--dtype", default="float32", choices=["float32", "float16", "bfloat16"], help="weights stay float32")
    add("--gpus", type=numbers, default="", help="such as 0,1; each rank of a host takes one")
    add("--kvstore", default="device", choices=["device", "local", "dist_sync", "dist_device_sync", "nccl"])
    add("--use_thumbnail", action="store_true", help="give a ResNet a stem for small images")
    add("--batch-norm", action="store_true", help="give a VGG batch normalisation")
    add("--use-pretrained", action="store_true", help="start from torchvision's weights, which it downloads")
    add("--prefix", type=Path, default=".", help="the folder for checkpoints")
    add(
        "--save-frequency", type=int, default=10, help="epochs between checkpoints; 0 saves not even the best"
    )
    add("--resume", default="", help="a checkpoint to go on from")
    add("--start-epoch", type=int, help="by default 0, or the one after the checkpoint's")
    add("--log-interval", type=int, default=50, help="batches between lines of the log")
    add("--builtin-profiler", type=int, default=0, help="1 writes profile.json and prints the operator table")
    add(
        "--profile",
        action="store_true",
        help="trace Python calls, print their time and memory, write a .prof",
    )
    args = parser.parse_args()

    sizes = [args.batch_size, args.epochs, args.num_batch, args.image_size]
    if any(size is not None and size < 1 for size in sizes) or min(args.num_worker, args.log_interval) < 0:
        parser.error("the counts and sizes must be above 0")
    if RANKS > 1 and args.kvstore in ("device", "local"):
        parser.error("several ranks need --kvstore dist_sync")
    if args.kvstore.startswith("dist") and "RANK" not in os.environ:
        parser.error(f"--kvstore {args.kvstore} uses DDP. Start it with torchrun")
    if args.gpus and max(args.gpus) >= torch.cuda.device_count():
        parser.error(f"there is no GPU {max(args.gpus)}: PyTorch sees {torch.cuda.device_count()}")
    if args.gpus and len(args.gpus) != int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        parser.error(f"each GPU needs its own rank. Start it with torchrun --nproc-per-node={len(args.gpus)}")
    args.device = f"cuda:{args.gpus[int(os.environ.get('LOCAL_RANK', 0))]}" if args.gpus else "cpu"
    return args


def fit_and_profile_python(trainer: Trainer) -> None:
    with opscope.profile(python=True) as recording:
        trainer.fit()
    if RANKS > 1:
        distributed.barrier()  # the ranks share one capture
    if RANK == 0:
        print(recording.stats(by="function"), flush=True)
        target = f"image-classifier-{trainer.args.model}-{trainer.args.mode}.prof"
        subprocess.run([sys.executable, "-m", "opscope", "export", recording.path, "-o", target], check=True)


def main() -> None:
    args = parse_arguments()
    if RANK == 0:
        handlers = [logging.StreamHandler(), logging.FileHandler("image-classification.log")]
        logging.basicConfig(format="%(message)s", handlers=handlers)
        log.setLevel(logging.INFO)
    log.info(args)
    if args.gpus:
        torch.cuda.set_device(args.device)
    if RANKS > 1:
        distributed.init_process_group("nccl" if args.gpus else "gloo")
    torch.manual_seed(args.seed + RANK)  # DDP gives every rank the weights of rank 0
    trainer = Trainer(args)

    if args.builtin_profiler:
        # Splitting fused operators, as aggregate_stats does by default, would run every mode as imperative.
        trace = f"rank{RANK}_profile.json" if RANKS > 1 else "profile.json"
        profiler.set_config(profile_all=True, aggregate_stats=True, fusion="keep", filename=trace)
        profiler.set_state("run")
    if args.profile:
        fit_and_profile_python(trainer)
    else:
        trainer.fit()
    if args.builtin_profiler:
        profiler.set_state("stop")
        if RANK == 0:
            print(profiler.dumps())
        profiler.dump()
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
