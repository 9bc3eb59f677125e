"""Runs the examples as real processes."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT, TORCHRUN, python

EXAMPLES = ROOT / "examples"


def on_two_ranks(name, *args, cwd):
    return python(TORCHRUN, EXAMPLES / f"{name}.py", *args, cwd=cwd)


def example(name, *args, cwd, check=True):
    """Forked from a server that has imported torch, which saves seconds on every run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchvision", "torch._dynamo"])
    command = [str(EXAMPLES / f"{name}.py"), *map(str, args)]
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, stream) for stream in ("stdout", "stderr")]
        process = context.Process(target=_run, args=(command, cwd, outputs))
        process.start()
        process.join()
        done = subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in outputs))
    assert not check or done.returncode == 0, done.stderr
    return done


def _run(command, cwd, outputs):
    import torch

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = command
    sys.path.insert(0, str(EXAMPLES))
    runpy.run_path(command[0], run_name="__main__")
