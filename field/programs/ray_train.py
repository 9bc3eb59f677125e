"""Train a small PyTorch model in a Ray actor, on a private cluster of one node."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Without it, Ray swaps 127.0.0.1 for a public address.
os.environ["AUTOSCALER_METRIC_PORT"] = "0"  # Any free port.
os.environ["HOME"] = os.getcwd()

import ray
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


# An actor and not a TorchTrainer, whose process group listens on every interface.
@ray.remote(num_cpus=1)
class Trainer:
    def __init__(self):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        labels = torch.randint(10, (2048,))
        features = torch.randn(10, 32)[labels] + 2 * torch.randn(2048, 32)
        self.loader = DataLoader(TensorDataset(features, labels), batch_size=32, shuffle=True)
        self.model = nn.Sequential(
            nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)

    def fit(self, steps):
        ends = []
        while len(ends) < steps:
            for x, y in self.loader:
                loss = nn.functional.cross_entropy(self.model(x), y)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                ends.append(time.perf_counter())
                if len(ends) == steps:
                    break
        return loss.item(), ends

    def checksum(self):
        return sum(p.double().abs().sum().item() for p in self.model.parameters())


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 12000

# Without this file in HOME, Ray asks the cloud metadata addresses where it runs, even with statistics off.
Path("ray_bootstrap_config.yaml").write_text("{}\n")
ray.init(
    address="local",
    num_cpus=1,
    num_gpus=0,
    object_store_memory=100 * 2**20,
    include_dashboard=False,
    log_to_driver=False,
    _node_ip_address="127.0.0.1",
    _temp_dir=f"/proc/{os.getpid()}/cwd/ray_tmp",  # The current folder, by a name short enough for a socket.
)
trainer = Trainer.remote()
loss, ends = ray.get(trainer.fit.remote(steps))
checksum = ray.get(trainer.checksum.remote())
ray.shutdown()

print("loss", loss)
print("checksum", checksum)
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
