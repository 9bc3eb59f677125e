"""record.py FOLDER all|auto [--fork] MODULE[:CASE]|SCRIPT.py...: records each, importing PyTorch only once.

The programs end long before a real detailed start would. So under `auto` the recorder is told which steps to
detail: the first two, and then one in four, in windows of two. All else is as in a long run.

A capture holds all the names and stacks that its process has seen, so with `--fork` each is quicker to read.
A fork's steps are slower, though, since it copies each page that it writes to.
"""

import functools
import importlib
import itertools
import multiprocessing
import runpy
import sys
from pathlib import Path

import torch

import opscope
from opscope.recording.session import policy_driver
from opscope.recording.session.detail_policy import DetailPolicy, Level


class MostlyLight(DetailPolicy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.steps_to_wait = 2
        self.turns = itertools.cycle(
            [(Level.LIGHT, 3), (Level.OPERATORS, 1), (Level.SHAPES, 1), (Level.LIGHT, 3)]
        )

    def poll(self, now):
        pass

    def at_step_end(self, now):
        self.detail, self.steps_to_wait = next(self.turns)


forks = "--fork" in sys.argv
folder, detail, *sources = (word for word in sys.argv[1:] if word != "--fork")
if detail == "auto":
    policy_driver.DetailPolicy = MostlyLight
programs = {}
for source in sources:
    if source.endswith(".py"):
        programs[Path(source).name] = functools.partial(runpy.run_path, source, run_name="__main__")
    else:
        module, _, wanted = source.partition(":")
        members = vars(importlib.import_module(module))
        found = {name[5:]: case for name, case in members.items() if name.startswith("case_")}
        programs |= {wanted: found[wanted]} if wanted else found


def record(name, program):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with opscope.profile(f"{folder}/{name}", detail=detail):
        program()


torch.optim.SGD([torch.zeros(1)])  # imports the rest of PyTorch
if forks:
    record("nothing", int)  # loads the probes
for name, program in programs.items():
    if not forks:
        record(name, program)
        continue
    child = multiprocessing.get_context("fork").Process(target=record, args=(name, program))
    child.start()
    child.join()
    assert child.exitcode == 0, name
