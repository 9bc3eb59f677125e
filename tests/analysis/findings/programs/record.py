"""record.py FOLDER MODULE [CASE...]: records each case in one process, since importing PyTorch is slow."""

import gc
import importlib
import sys

import torch

import opscope

folder, module, *wanted = sys.argv[1:]
torch.optim.SGD([torch.zeros(1)])  # imports the rest of PyTorch
for name, case in list(vars(importlib.import_module(module)).items()):
    if name.startswith("case_") and (not wanted or name[5:] in wanted):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        gc.collect()
        with opscope.profile(f"{folder}/{name[5:]}"):
            case()
