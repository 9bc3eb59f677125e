"""record.py FOLDER MODULE[:CASE]...: records each case in one process, since importing PyTorch is slow."""

import importlib
import sys

import torch

import opscope

folder, *wanted = sys.argv[1:]
torch.optim.SGD([torch.zeros(1)])  # imports the rest of PyTorch
for module, _, only in (word.partition(":") for word in wanted):
    for name, case in list(vars(importlib.import_module(module)).items()):
        if name.startswith("case_") and only in ("", name[5:]):
            torch.set_num_threads(1)
            torch.manual_seed(0)
            with opscope.profile(f"{folder}/{name[5:]}"):
                case()
