"""Serve a tiny text classifier with LitServe, send it requests and shut it down."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import litserve as ls
import requests
import torch
from torch import nn


class Classifier(ls.LitAPI):
    def setup(self, device):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, batch_first=True)
        self.model = nn.Sequential(
            nn.Embedding(256, 32), nn.TransformerEncoder(layer, 3), nn.Linear(32, 4)
        ).eval()

    def decode_request(self, request):
        return torch.tensor([list(request["text"].encode())])

    def predict(self, tokens):
        with torch.inference_mode():
            return self.model(tokens).mean(dim=1).softmax(dim=-1)[0]

    def encode_response(self, output):
        return {"label": output.argmax().item(), "score": output.max().item()}


def serve(port):
    os.dup2(2, 1)  # The server's messages hold its port, so they go to stderr.
    server = ls.LitServer(Classifier(), accelerator="cpu", workers_per_device=1)
    server.run(host="127.0.0.1", port=port, log_level="warning", generate_client_file=False)


def wait_until_ready(session, url, server):
    while server.is_alive():
        with contextlib.suppress(requests.ConnectionError):
            if session.get(f"{url}/health", timeout=120).ok:
                return
        time.sleep(0.2)
    sys.exit("The server did not start.")


def main():
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
    random.seed(0)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(port,))
    server.start()

    ends, total = [], 0.0
    try:
        with requests.Session() as session:
            session.trust_env = False
            wait_until_ready(session, url, server)
            for _ in range(steps):
                text = " ".join(random.choices(["good", "bad", "film", "plot", "very", "not"], k=8))
                response = session.post(f"{url}/predict", json={"text": text}, timeout=60)
                response.raise_for_status()
                total += response.json()["score"]
                ends.append(time.perf_counter())
    finally:
        if server.is_alive():
            os.kill(server.pid, signal.SIGINT)
        server.join()

    print("sum of scores", total)
    mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
    Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))


if __name__ == "__main__":
    main()
