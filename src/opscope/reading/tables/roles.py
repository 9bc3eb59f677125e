"""What the frameworks' own files and spans are for. The patterns that several checks share are here."""

import re
from enum import Enum, auto
from functools import lru_cache


class FileRole(Enum):
    LOADER = auto()
    FETCH = auto()  # a loader's worker makes a batch
    MODULE_CALL = auto()  # between a layer and its caller
    COMPILED_CALL = auto()  # torch.compile's code around a graph
    ENGINE = auto()  # of a framework that computes on threads of its own
    AUTOGRAD = auto()
    COLLECTIVE = auto()
    PARALLEL = auto()  # wraps a model or a call that may wait for other ranks
    HANDOFF = auto()  # the standard library's ways of receiving from another thread or process
    QUEUE = auto()
    EVENT_LOOP = auto()  # runs a task
    REQUEST = auto()  # opscope's own frame around the handling of one request
    IMPORT = auto()
    LONG_JOB = auto()  # saving, loading, compiling and importing
    TRACEBACK = auto()


class NameRole(Enum):
    WRAPPER = auto()  # around the operators that do the work, or a wait, or a hook
    MATRIX = auto()
    SYNC = auto()  # a call of a device's runtime that waits until the device is done
    MAY_BLOCK = auto()  # one that does so for some arguments
    REDUCES = auto()
    GATHERS = auto()
    FOR_A_REDUCTION = auto()  # copies gradients to or from a collective's buffer, or starts that collective


_FILES = {
    FileRole.LOADER: r"torch/utils/data/",
    FileRole.FETCH: r"torch/utils/data/_utils/fetch\.py$",
    FileRole.MODULE_CALL: r"(torch/nn/modules/module|mxnet/gluon/block)\.py$",
    FileRole.COMPILED_CALL: r"torch/_dynamo/eval_frame\.py$",
    FileRole.ENGINE: r"-packages/(mxnet|jax)/",
    FileRole.AUTOGRAD: r"torch/autograd/",
    FileRole.COLLECTIVE: r"torch/distributed/distributed_c10d\.py$",
    FileRole.PARALLEL: r"torch/(nn/parallel|distributed)/",
    FileRole.HANDOFF: r"/(queues?|threading|selectors|connection|synchronize|pool|_base|popen_\w+)\.py$",
    FileRole.QUEUE: r"/queue\.py$",
    FileRole.EVENT_LOOP: r"/asyncio/events\.py$",
    FileRole.REQUEST: r"opscope/recording/probes/servers\.py$",
    FileRole.IMPORT: r"importlib[./]_bootstrap",
    FileRole.LONG_JOB: (
        r"torch/(serialization|_dynamo|_inductor|distributed/checkpoint)|safetensors|importlib|jax/_src/compil"
    ),
    FileRole.TRACEBACK: r"(^|/)traceback\.py$",
}
_NAMES = {
    NameRole.WRAPPER: r"^(autograd|torch|_?c10d\w*|profiler)::",
    NameRole.MATRIX: r"(?i)mm|matmul|linear|conv(?!ert)|attention|einsum|rnn|lstm|gru|dot|dense|connected",
    NameRole.SYNC: r"Synchronize",
    NameRole.MAY_BLOCK: r"Memcpy|Free$",
    NameRole.REDUCES: r"(?i)all_?reduce|reduce_?scatter",
    NameRole.GATHERS: r"(?i)all_?gather",
    NameRole.FOR_A_REDUCTION: r"reducer::|c10d::allreduce",
}


@lru_cache(1 << 16)
def file_has(file: str, role: FileRole) -> bool:
    return bool(re.search(_FILES[role], file))


def name_has(name: str, role: NameRole) -> bool:
    return bool(re.search(_NAMES[role], name))
