"""Classify random graphs by their density with a PyTorch Geometric GCN."""

import json
import random
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 3200
torch.set_num_threads(1)
seed_everything(0)


class GCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList([GCNConv(8, 32), GCNConv(32, 32), GCNConv(32, 32)])
        self.head = torch.nn.Linear(32, 2)

    def forward(self, x, edge_index, batch):
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.head(F.dropout(global_mean_pool(x, batch), p=0.5, training=self.training))


def graph(label):
    nodes = random.randint(10, 24)
    edge_index = erdos_renyi_graph(nodes, 0.3 if label else 0.15)
    return Data(x=torch.randn(nodes, 8), edge_index=edge_index, y=torch.tensor([label]))


loader = DataLoader([graph(i % 2) for i in range(512)], batch_size=32, shuffle=True)
model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

ends = []
while len(ends) < steps:
    for data in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.x, data.edge_index, data.batch), data.y)
        loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())
        if len(ends) == steps:
            break

print("loss", loss.item())
print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
