"""The rare facts that a process leaves beside its events, a line of JSON each. `tag` is the line's `note`.

Only readers import this. The recorder writes the same keys without it, to keep msgspec out of the program.
"""

from typing import Annotated

import msgspec

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]  # for what goes into NumPy or DuckDB
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class Note(msgspec.Struct, tag_field="note"):
    """Times are nanoseconds since the epoch. A field that a released version did not write has a default."""


class ProcessFacts(Note, tag="process"):
    """What the process learnt after it wrote `process.json`. These replace the fields of that file."""

    label: str | None = None
    rank: int | None = None
    world_size: int | None = None
    device_name: str | None = None
    device_properties: dict[str, float] = {}  # the fields of `GpuModel` in analysis/hardware/gpus.py
    fusion: str | None = None
    versions: dict[str, str] = {}
    replaced: bool = False  # by another program, through `exec`


class RecorderWarning(Note, tag="warning"):
    text: str
    lost: bool = False  # then the capture is incomplete


class Buffering(Note, tag="buffering"):
    """This engine keeps its operators in memory for a while, so a kill loses the latest."""

    engine: str


class LightSteps(Note, tag="light steps"):
    """An engine's profiler was stopped, so the later steps have no operators."""


class GpuTraced(Note, tag="gpu"):
    cupti: str = ""  # the library's file name
    cuda_driver: int | None = None


class DeviceMemory(Note, tag="device memory"):
    device: str
    bytes: _Int64  # its capacity


class AllocatorState(Note, tag="allocator"):
    """Of a memory snapshot: what CUDA's caching allocator held when it was taken."""

    device: str
    reserved_bytes: int
    segments: int
    free_bytes: int
    free_blocks: int
    largest_free_bytes: int


class FailedRequest(Note, tag="failed request"):
    """Of a memory snapshot: the last allocation that the device had no room for."""

    device: str
    bytes: int
    device_free_bytes: int | None
    time_ns: int
    stack: list[tuple[str, str, int, int]]  # as in `Error`
    later_allocations: int


class EarlierTensors(Note, tag="earlier tensors"):
    """The tensors that were made while recording was off have been searched for, and are counted."""


class CpuPeaks(Note, tag="peaks"):
    """The host's limits, which `opscope run` measured after the program had ended."""

    flops_per_s: float  # in float32
    bytes_per_s: float
    by_dtype: dict[str, float] = {}  # the FLOP/s in the other types that the program used


class Threads(Note, tag="threads"):
    """A reading of PyTorch's thread pool. With one thread, there is only that number."""

    threads: _Int64 = 1
    cpus: list[int] = []  # that the process may run on
    quota: int | float | None = None  # the CPUs' worth of time that its container allows
    time_ns: int = 0  # on the monotonic clock
    running_ns: _Int64 | None = None  # summed over all threads, since they began
    queued_ns: _Int64 | None = None  # the same, for the time that they waited for a CPU


class Recompile(Note, tag="recompile"):
    function: str | None = None
    file: str | None = None
    line: int | None = None
    reason: str = ""
    time_ns: _Int64 | None = None
    limit_reached: bool = False  # the compiler gave up on the function


class GraphBreak(Note, tag="graph break"):
    """A line that torch.compile could not trace."""

    function: str
    file: str
    line: int | None = None
    reason: str = ""


class Padding(Note, tag="padding"):
    """The input of one call of a model, as counts."""

    time_ns: _Int64
    calls: _Count  # how many calls it stands for: itself, and those until the next note
    rows: _Count
    width: _Count
    lengths: Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=2**31)]], msgspec.Meta(min_length=1)]


class Dataflow(Note, tag="dataflow"):
    """Which lines of one of the user's functions use the results of which others."""

    file: str
    line: int  # where the function begins
    at: int | None = None  # the line that was running when a step ended
    uses: list[tuple[int, list[int]]] = []  # a line, and the lines that set what it reads


class Gradients(Note, tag="gradients"):
    """Layers are given by model and path."""

    steps: int = 0
    unused: list[tuple[str, str, int]] = []  # no optimizer holds their weights; with the weights' version
    trained: list[tuple[str, str]] = []
    since_ns: int = 0  # when its stage began. That lasts until a note has a later time.


class Holder(msgspec.Struct):
    """A variable of the program that keeps memory alive."""

    name: str
    function: str | None = None  # whose variable it is
    lines: list[tuple[str, str, int]] = []  # the lines that add to it: function, file and line
    is_tensor: bool = False
    limit: int | None = None  # the most items that it has room for
    items: int | None = None  # how many it holds now, if it has a limit
    is_dataset_cache: bool = False
    is_trimmed: bool = False  # the code that adds to it also removes from it
    # In `Holders`:
    bytes: int = 0
    graph_bytes: int = 0  # of those, what it holds through the autograd graph
    all_bytes: int = 0  # with its tensors of every other age, if it has a limit
    born_ns: list[_Int64] = []  # when some of its tensors were made
    # In `OutsideTensors`:
    each: _Int64 = 0  # bytes for each tensor that `count` rises by
    is_shared: bool = False  # with another process
    # In `ResidentHolder`:
    through_views: bool = False  # it holds slices, which keep whole arrays alive


class Holders(Note, tag="holders"):
    """The variables that keep the tensors which pile up."""

    holders: list[Holder]
    time_ns: int = 0


class OutsideTensors(Note, tag="outside tensors"):
    """A count that includes the tensors whose memory is NumPy's or another process'."""

    time_ns: _Int64
    count: _Int64
    holder: Holder | None = None


class ResidentHolder(Note, tag="resident holder"):
    """The variable that grew the most while the process did."""

    holder: Holder
    bytes_per_step: int


class MemoryLimit(Note, tag="memory limit"):
    name: str = "the limit"
    bytes: int = 0


class Error(Note, tag="error"):
    """An exception that ended the process."""

    type: str
    message: str = ""
    stack: list[tuple[str, str, int | None, int]] = []  # function, file, line and origin, outermost first
    layer: str | None = None
    thread: str | None = None  # set if only this thread ended
    is_task: bool = False  # `thread` is the name of an asyncio task
    is_memory: bool = False  # by its type
    is_from_engine: bool = True  # and not from a `raise` of the program or a client library
    is_remote: bool = False  # it was raised in a worker first
    is_step_cut_short: bool = False  # it ended the call that would have completed the latest step
    time_ns: int = 0
    limit: MemoryLimit | None = None


class ThreadError(Error, tag="thread error"):
    """An exception that ended a thread."""


class CaughtError(Error, tag="caught error"):
    """The latest exception that the program printed, or was handling when it chose to exit."""


class ExitCall(Error, tag="exit call"):
    """The latest call of `sys.exit` or its like that asked for a status other than 0."""


class Exit(Note, tag="exit"):
    status: int  # a signal's number is negative
    kernel_kills: int = 0  # the out-of-memory kills in its container while it ran


class CommandExit(Exit, tag="command exit"):
    """The exit of a shell or other command that lay between `opscope run` and this process."""


class AskedToEnd(Note, tag="asked to end"):
    """Another process of the job sent it this signal."""

    signal: int
    time_ns: int


class OptimizerMade(Note, tag="optimizer made"):
    """The process made an optimizer, so it means to train, even if it never got that far."""


class OptimizerSteps(Note, tag="optimizer steps"):
    can_fuse: bool  # it takes `fused=True`, and was not given that


class ThreadPlace(msgspec.Struct):
    thread: int | None
    file: str
    line: int | None


class LockWait(Note, tag="takes a lock"):
    """A thread stood at a line that takes a lock, or joins a thread."""

    file: str
    line: int | None
    thread: int | None = None
    is_join: bool = False
    holder: ThreadPlace | None = None  # the thread that holds the lock, or that is joined
    will_wake: bool = False  # the holder waited with a timeout


class GroupThreads(Note, tag="group threads"):
    """The threads on which gloo runs the collectives of one process group."""

    group: str
    ranks: list[int]
    threads: list[int]


class CollectiveWait(Note, tag="waiting"):
    collective: str
    ranks: list[int] | None = None  # None for all
