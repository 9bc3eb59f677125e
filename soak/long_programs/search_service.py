import json
import socket
import sys
import threading
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

model = nn.Sequential(
    nn.EmbeddingBag(5000, 512),
    nn.Linear(512, 768),
    nn.GELU(),
    nn.Linear(768, 768),
    nn.GELU(),
    nn.Linear(768, 128),
).eval()
catalog = torch.randn(50000, 128)


@torch.inference_mode()
def handle(request):
    query = F.normalize(model(torch.tensor(request["tokens"])))
    items = F.normalize(catalog)
    return {"hits": (query @ items.T).topk(5).indices.tolist()}


def serve(listener):
    conn, _ = listener.accept()
    with conn, conn.makefile("rb") as lines:
        for line in lines:
            conn.sendall(json.dumps(handle(json.loads(line))).encode() + b"\n")


with socket.create_server(("127.0.0.1", 0)) as listener:
    server = threading.Thread(target=serve, args=(listener,), daemon=True)
    server.start()
    with socket.create_connection(listener.getsockname()) as sock, sock.makefile("rb") as replies:
        step, start = 0, time.perf_counter()
        while time.perf_counter() - start < SECONDS:
            step += 1
            sock.sendall(json.dumps({"tokens": torch.randint(5000, (2, 12)).tolist()}).encode() + b"\n")
            reply = json.loads(replies.readline())
        print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
    server.join()
