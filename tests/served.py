"""Running a real server on 127.0.0.1 under opscope, and sending it requests."""

import http.client
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from recorded import write

import opscope


def serve(folder, source, command, route, clients, requests=24, after_each=lambda: None):
    """The trace, and the seconds that each request took by its client's clock."""
    write(folder, source, "service.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run = [sys.executable, "-m", "opscope", "run", "-q", "-o", "run", *command.format(port).split()]
    server = subprocess.Popen(run, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def get(path):
        began, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
        status = connection.getresponse().status
        connection.close()
        return status, time.perf_counter() - began

    def ask(number):
        answer = get(f"/{route}/alice{number}?key=alice")
        after_each()
        return answer

    try:
        for _ in range(600):
            try:
                get("/alice-was-here")
                break
            except OSError:
                time.sleep(0.1)
        with ThreadPoolExecutor(clients) as pool:
            statuses, times = zip(*pool.map(ask, range(requests)), strict=True)
        time.sleep(0.3)
    finally:
        server.terminate()
        server.wait(60)
    assert set(statuses) == {200}
    assert not any(b"alice" in path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file())
    return opscope.load(folder / "run"), sorted(times)
