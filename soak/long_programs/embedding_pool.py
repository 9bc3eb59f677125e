import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 3).eval()
requests = torch.randn(16, 4, 64, 256)


def client(offset, deadline):
    served = 0
    with torch.inference_mode():
        while time.perf_counter() < deadline:
            F.normalize(model(requests[(offset + served) % 16]).mean(1))
            served += 1
    return served


start = time.perf_counter()
with ThreadPoolExecutor(2) as pool:
    step = sum(pool.map(client, range(2), [start + SECONDS] * 2))
print(f"{step} steps, {2000 * (time.perf_counter() - start) / step:.1f} ms/step")
