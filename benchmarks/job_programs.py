"""Programs of several processes for bench_long.py. They are run as those of long_programs.py are."""

import asyncio
import itertools
import logging
import multiprocessing.util
import os
import socket
import sys
import threading
import warnings
from http.client import HTTPConnection

from long_programs import main, torch_training, use_up_the_detailed_start

SPAWN = multiprocessing.get_context("spawn")


def encoder():
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, batch_first=True)
    return torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.TransformerEncoder(layer, 6))


def classifier():
    import torch

    model = encoder().eval()
    use_up_the_detailed_start()

    @torch.inference_mode()
    def classify(text):
        return {"score": model(torch.tensor([list(text.encode())])).mean().item()}

    return classify


def in_child(function, *arguments):
    SPAWN.Process(target=function, args=arguments, daemon=True).start()


def asking(server, *arguments):
    """A step is one request to `server`, which gets a listening socket in a process of its own."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_child(server, listener, *arguments)
    connection = HTTPConnection(*listener.getsockname())

    def step():
        connection.request("GET", "/classify/not-a-very-good-film-but-a-very-good-plot")
        response = connection.getresponse()
        assert response.read() and response.status == 200

    return step


def run_fastapi(listener, handler):
    import fastapi
    import uvicorn

    app = fastapi.FastAPI()
    app.get("/classify/{text}")(handler)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])


def serve_with_fastapi(listener):
    run_fastapi(listener, classifier())


def serve_with_flask(listener):
    import flask
    import werkzeug.serving

    app = flask.Flask(__name__)
    app.get("/classify/<text>")(classifier())
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    werkzeug.serving.make_server("127.0.0.1", 0, app, threaded=True, fd=listener.fileno()).serve_forever()


def answer_from_queue(questions, answers):
    classify = classifier()
    for number, text in iter(questions.get, None):
        answers.put((number, classify(text)))


def serve_from_queues(listener, questions, answers):
    waiting, numbers = {}, itertools.count()

    def hand_out_answers():
        for number, answer in iter(answers.get, None):
            future = waiting.pop(number)
            future.get_loop().call_soon_threadsafe(future.set_result, answer)

    async def classify(text: str):
        future = waiting[number := next(numbers)] = asyncio.get_running_loop().create_future()
        questions.put((number, text))
        return await future

    threading.Thread(target=hand_out_answers, daemon=True).start()
    run_fastapi(listener, classify)


def fastapi_server():
    return asking(serve_with_fastapi)


def flask_server():
    return asking(serve_with_flask)


def model_behind_queues():
    queues = SPAWN.Queue(), SPAWN.Queue()
    in_child(answer_from_queue, *queues)
    step = asking(serve_from_queues, *queues)
    return lambda kept=queues: step()


def loader_workers():
    import torch

    texts = torch.randint(0, 256, (100_000, 16))
    warnings.simplefilter("ignore")  # of more workers than cores
    use_up_the_detailed_start()
    loader = torch.utils.data.DataLoader(texts, batch_size=4, shuffle=True, num_workers=4)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return torch_training(encoder(), lambda model: model(next(batches)).square().mean())


def rank_step(rank, store):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    use_up_the_detailed_start()
    texts, model = torch.randint(0, 256, (4, 16)), torch.nn.parallel.DistributedDataParallel(encoder())
    return torch_training(model, lambda model: model(texts).square().mean())


def second_rank(store):
    step = rank_step(1, store)
    while True:
        step()


def two_ranks():
    store = os.path.join(multiprocessing.util.get_temp_dir(), "store")
    in_child(second_rank, store)
    return rank_step(0, store)


if __name__ == "__main__":
    main(globals()[sys.argv[1]], *map(float, sys.argv[2:]))
