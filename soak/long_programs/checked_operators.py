import sys
import time

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

torch.set_num_threads(1)


def checksum(rounds):
    total = 0
    for number in range(rounds):
        total += number * number
    return total


class Checked(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten.addmm.default:
            checksum(20_000)
        return operator(*arguments, **(keywords or {}))


model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.ReLU())])
optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.randn(128, 256)
end = time.perf_counter() + float(sys.argv[1])
while time.perf_counter() < end:
    optimizer.zero_grad()
    with Checked():
        outputs = model(inputs)
    outputs.square().mean().backward()
    optimizer.step()
