"""Training loops on the stand-in, which go on into light steps. Usage: loops.py CASE."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch

import opscope
from opscope.doctor.driver import Device
from opscope.recording.session import detail_policy

MS = 1_000_000
gpu = Device()


class Layer(torch.nn.Module):
    def __init__(self, kernels, nanoseconds):
        super().__init__()
        self.weight, self.kernels, self.nanoseconds = torch.nn.Parameter(torch.ones(4)), kernels, nanoseconds

    def forward(self, x):
        for _ in range(self.kernels):
            gpu.spin(self.nanoseconds, "gemm")  # launches
        return x * self.weight


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.03)  # reads
        return torch.ones(4)


def train(steps, kernels, nanoseconds, batches=None, after_step=lambda step: None, head_start=0):
    """A step launches ten times `kernels`. A head start fills the queue even on a busy machine."""
    model = torch.nn.Sequential(*(Layer(kernels, nanoseconds) for _ in range(10)))
    # An optimizer takes seconds to import.
    end_step = torch.optim.SGD(model.parameters(), 0.0).step if sys.argv[1] == "gpu_bound" else opscope.step
    # As if the run were so old that it has detail left for some twenty steps.
    detail_policy.FIRST_ALLOWANCE = 0.002
    if head_start:
        gpu.spin(head_start, "head_start")
    for step, batch in zip(range(steps), batches or [torch.ones(4)] * steps, strict=False):
        model.zero_grad()
        model(batch).sum().backward()
        end_step()
        after_step(step)
    gpu.wait()


def gpu_bound(after_step=lambda step: None):
    train(200, 10, 400_000, after_step=after_step, head_start=1000 * MS)


def launch_bound():
    train(1000, 30, 500)


def input_bound():
    train(200, 1, MS, torch.utils.data.DataLoader(SlowData()))


def syncing():
    def log(step):
        gpu.wait()  # syncs
        time.sleep(0.02)

    train(150, 1, 3 * MS, after_step=log)


def losing():
    gpu_bound(lambda step: step == 100 and gpu.driver.stand_in_lose_records_for(ctypes.c_uint64(1000 * MS)))


def hanging():
    """The host goes on for some steps, until the queue is full."""

    def hang(step):
        if step == 60:
            gpu.spin(3600_000 * MS, "endless")
            signal.alarm(9)

    gpu_bound(hang)


def toiling():
    """One long step in which no buffer comes back, though the host keeps launching."""

    def toil(step):
        if step == 60:
            signal.alarm(9)
            while True:
                gpu.spin(20 * MS, "gemm")

    gpu_bound(toil)


def absent_rank():
    """Rank 0's collective spins on its device, since rank 1 never joins it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, rank = Path("store").absolute().as_uri(), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    train(300, 1, MS // 10)  # so the collective comes in a light step
    torch.distributed.barrier()
    opscope.step()
    signal.alarm(9)
    if rank == 1:
        time.sleep(60)  # stays away
    with torch.profiler.record_function("nccl:all_reduce"):
        gpu.spin(3600_000 * MS, "ncclDevKernel_AllReduce")
    gpu.wait()


if __name__ == "__main__":
    while not gpu.driver.stand_in_is_claimed():
        time.sleep(0.01)
    globals()[sys.argv[1]]()
