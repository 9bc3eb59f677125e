"""Multiply two large matrices in an exported graph, and profile a window of the iterations."""

import argparse
import time

import torch

from opscope import profiler


class Product(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.mm(left, right)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile_filename", default="profile_matmul_20iter.json")
    parser.add_argument("--iter_num", type=int, default=100)
    parser.add_argument("--begin_profiling_iter", type=int, default=50, help="the first one profiled")
    parser.add_argument("--end_profiling_iter", type=int, default=70, help="the first one after the window")
    parser.add_argument("--size", type=int, default=4096, help="rows and columns of each matrix")
    args = parser.parse_args()
    if not 0 <= args.begin_profiling_iter < args.end_profiling_iter <= args.iter_num:
        parser.error("the window needs 0 <= --begin_profiling_iter < --end_profiling_iter <= --iter_num")
    if args.size < 1:
        parser.error("--size must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    profiler.set_config(profile_symbolic=True, filename=args.profile_filename)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    left, right = (torch.empty(args.size, args.size, device=device).uniform_(-1, 1) for _ in range(2))
    graph = torch.export.export(Product(), (left, right)).module()

    def multiply(times: int) -> float:
        began = time.perf_counter()
        for _ in range(times):
            graph(left, right)
            if device == "cuda":
                torch.cuda.synchronize()
        return time.perf_counter() - began

    profiled = args.end_profiling_iter - args.begin_profiling_iter
    multiply(args.begin_profiling_iter)
    profiler.set_state("run")
    seconds = multiply(profiled)
    profiler.set_state("stop")
    multiply(args.iter_num - args.end_profiling_iter)
    profiler.dump()

    print(f"duration: {seconds:.6f} s for {profiled} products")
    print(f"{seconds * 1000 / profiled:.4f} ms/operator")
    print(f"The trace is {args.profile_filename}")


if __name__ == "__main__":
    main()
