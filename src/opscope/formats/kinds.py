"""The small vocabularies of the capture format and the tables. The numbers are stored: never change one."""

from enum import Enum, IntEnum


class SpanKind(IntEnum):
    OTHER = 0  # an imported span that nothing more is known about
    OPERATOR = 1  # an eager operator, or a node of the backward pass
    GRAPH_OPERATOR = 2  # an operator or fused kernel that ran inside a hybrid or symbolic graph
    RANGE = 3  # a framework's annotation around other work: `record_function`, a whole graph's run
    USER = 4  # `opscope.span` and the objects of `opscope.profiler`
    API = 5  # a call into a runtime: MXNet's C API, CUDA, HIP
    KERNEL = 6  # compute on a device
    COPY = 7  # a copy or a fill on a device
    DEVICE_NOTE = 8  # an annotation or a wait on a device, which is not work
    COLLECTIVE = 9  # communication between ranks on the host, from its start to its completion
    COLLECTIVE_KERNEL = 10  # the same on a device
    COMPILE = 11
    PYTHON = 12  # a Python call in an imported trace


class LayerCall(IntEnum):
    FORWARD = 0  # one call of a module
    BACKWARD = 1  # one piece of its backward pass
    FORWARD_PIECE = 2  # a graph's node or a kernel that does part of its forward pass
    RECOMPUTE = 3  # a call made again during backward, by activation checkpointing


class Phase(IntEnum):
    NONE = 0
    DATA = 1  # waiting for a batch
    FORWARD = 2  # a top-level call of a model or a graph
    BACKWARD = 3
    OPTIMIZER = 4
    COMPILE = 5
    # These lie over the others instead of nesting among them.
    STEP = 6  # a whole step that the user, or an imported trace, marked
    GC = 7
    OPSCOPE = 8  # a delay of opscope's own making
    CHECKPOINT = 9  # saving weights; this one nests
    RECOMPUTE = 10  # a model's call during backward, by activation checkpointing


class SampleState(IntEnum):
    PYTHON = 0  # held the interpreter
    OPERATOR = 1  # inside a framework's operator or graph
    NATIVE = 2  # other compiled code that let go of the interpreter
    WAITING = 3  # asleep: on a lock, a queue, I/O or the interpreter


class Sleep(IntEnum):
    """What a waiting thread waits for."""

    UNKNOWN = 0
    LOCK = 1  # another thread: a lock or a queue. Before format 3, the interpreter too.
    OTHER = 2  # a timer, a file, a socket or another process
    CLIENT = 3  # a socket that the process listens on, or has accepted
    INTERPRETER = 4  # the GIL


class Cpu(IntEnum):
    """Whether a sampled thread had one."""

    UNKNOWN = 0  # or it was asleep
    HAD = 1
    IN_LINE = 2  # it was ready to run, and had none


class Wait(IntEnum):
    """What a lane, which is a thread or an asyncio task, did on a channel."""

    PUT = 1  # into a queue, or a semaphore's release
    GET = 2
    SET = 3  # an event or a future, or the start of a thread, or the waking of a task
    AWAIT = 4  # for a SET or a FINISH
    SEND = 5  # into a pipe
    RECEIVE = 6
    PAIR = 7  # says that its channel and its `behind` are the two ends of one pipe
    HOLD = 8  # a lock, which the next ACQUIRE took
    ACQUIRE = 9
    TIMEOUT = 10  # a wait that got nothing, or that only looked whether something is there
    BEGIN = 11  # a pool's thread begins the function in its `frame`
    SUSPEND = 12  # a task
    RESUME = 13  # its `frame` is where it was suspended
    REQUEST = 14  # the same, because a client has sent something
    FINISH = 15  # the end of a thread or task
    GAP = 16  # the process recorded no waits for this long


class DeviceWatch(IntEnum):
    """What the GPU recorder knows of a stretch of the host's time."""

    KNOWN = 0  # the records of all the work that was launched in it have arrived
    STALLED = 1  # some work was unfinished, none arrived, and the program made no call of CUDA
    COARSE = 2  # its sums cross the edges of phases, to save space after very many steps


class Origin(IntEnum):
    USER = 0
    LIBRARY = 1  # the standard library, installed packages and built-in functions
    OPSCOPE = 2


class Role(IntEnum):
    """What a tensor is known to be. For the rest, the phase that allocated it tells."""

    UNKNOWN = 0
    PARAMETER = 1
    BUFFER = 2
    OPTIMIZER_STATE = 3


class MarkScope(IntEnum):
    GLOBAL = 0
    PROCESS = 1
    THREAD = 2
    TASK = 3
    MARKER = 4


class Gauge(Enum):
    """The names of opscope's own counters, whose category is "opscope"."""

    REFERENCE_LOOP = "reference loop, ns"
    RESIDENT = "resident bytes"
    PRIVATE = "private bytes"  # resident, without files and shared memory
    MOST_RESIDENT = "most resident bytes"  # at the start, and whenever it has set a new record
    UNSHARED = "unshared bytes"  # of a forked process: the pages that no other process has
    # These cover the time since the previous reading. A device's name completes each of their names.
    LEAST_TENSOR_BYTES = "least tensor bytes on "
    MOST_TENSOR_BYTES = "most tensor bytes on "
    ALLOCATOR_PEAK = "most allocated bytes on "  # by the allocator's own count, which has its rounding
    RESERVED = "most reserved bytes on "
    # Running totals, for the thread that writes them.
    ON_CPU = "on a CPU, ns"
    WAITING_FOR_CPU = "waiting for a CPU, ns"
    PREEMPTED = "preempted, ns"  # the part of that whose place is known: it rises only across such a place
    IN_KERNEL = "in the kernel, ns"  # a part of ON_CPU
    OTHER_THREADS = "other threads on a CPU, ns"
