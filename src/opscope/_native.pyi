"""The recorder and the decoder, built from native/. Internal."""

from collections.abc import Callable
from mmap import mmap
from types import CodeType, FrameType
from typing import Any, Literal, TypeVar, final

_Function = TypeVar("_Function", bound=Callable[..., Any])

@final
class span:
    def __new__(cls, name: str) -> span: ...
    @property
    def name(self) -> str: ...
    def __enter__(self) -> span: ...
    def __exit__(self, *exception: object) -> None:
        """Ends this thread's latest start, else any thread's. Without a start it does nothing."""
    def __call__(self, function: _Function) -> _Function: ...

def span_in(category: str, name: str, /) -> span: ...
def set_span_decorator(decorate: Callable[[span, Any], Any], /) -> None: ...

# Sinks: each writes one process's folder of one capture, and takes the features that it is set to.
def open_sink(
    folder: str,
    keep: int,
    free_found: int,
    may_map: bool,
    announces_failure: bool,
    not_before: int,
    inherited_definitions: int,
    may_thin: bool,
    /,
) -> int: ...
def set_features(sink: int, features: int, /) -> None: ...
def features() -> int:
    """What any sink wants now, including the detail that a light step leaves out."""

def set_sparing(on: bool, /) -> None: ...
def set_detail(on: bool, /) -> None:
    """Off, for light steps, no sink gets operators, layer calls or single tensors."""

def follow_layers(on: bool, /) -> None:
    """Has threads keep track of their layer and operator even in a pause or a light step."""

def cost_of_turn_readings() -> int:
    """The nanoseconds that detailed steps have spent asking whether their thread had a CPU."""

def detail_events() -> int: ...
def definitions_at_fork() -> int: ...
def put_in_sink(sink: int, name: str, data: bytes, /) -> None: ...
def append_to_file(path: str, data: bytes, /) -> None:
    """Like the next two, it waits only while the disk is quick. An error that comes later is not raised."""

def replace_file(path: str, data: bytes, /) -> None: ...
def make_folder_with(path: str, data: bytes, /) -> None: ...
def flush(sink: int, /) -> None: ...
def write_open_spans(sink: int, /) -> None:
    """Writes the user's unfinished spans as far as they have come. Their end adds only what follows."""

def mark_sink(sink: int, name: int, /) -> None:
    """A mark that no other sink gets."""

def discard_events(sink: int, /) -> None: ...
def close_sink(sink: int, /) -> None: ...
def span_totals(sink: int, reset: bool, /) -> list[tuple[bytes, int, int, int, int, int]]:
    """Since the last reset: each name's definition, count, and total, self, shortest and longest time."""

def set_draining(on: bool, /) -> bool:
    """False if the thread could not be stopped, since it is stuck in a write."""

# The background thread, and calls on the main thread.
def set_housekeeping(callback: Callable[[], object] | None, /) -> None: ...
def is_background_thread() -> bool: ...
def idle_until(*files: bytes) -> None:
    """In a long pause, housekeeping runs once a second until one of these exists.

    With none, it keeps its pace.
    """

def call_when_back_in(frame: FrameType, callback: Callable[[], object], /) -> bool:
    """Calls it once the main thread has returned to `frame`. False if that cannot be arranged."""

def pending_calls() -> tuple[int, int, int, int, int, int, int, int] | None:
    """The members of `_Layout` in recording/attach/entry.py. None from Python 3.14."""

# Events. writer/events.py has the typed forms.
def now() -> int:
    """Nanoseconds since the Unix epoch, on a clock that never steps."""

def define(kind: int, n0: int, n1: int, n2: int, t0: str, t1: str, t2: str, /) -> int: ...
def emit(table: int, feature: int, track: int, start: int, /, *fields: int) -> None: ...
def current_track() -> int: ...
def current_layer() -> int: ...

# Reading a capture.
def decode(
    data: bytes, at_end: bool, undrained: dict[int, int], /
) -> tuple[dict[int, bytes], dict[int, int], int, bool]:
    """Columns by table, positions by ring, bytes used, and whether any of those were damaged."""

def first_chunk(data: bytes, /) -> int:
    """Where the first chunk with a right checksum begins, or the length of `data` if none does."""

def index_definitions(data: bytes, may_be_lost: int, /) -> bytes:
    """Three 64-bit integers for number 0 and each whole definition: its end, its kind, and a hash or 0.

    Names, details, functions and frames have a hash, the same in every process. The first `may_be_lost`
    definitions can be blank.
    """

# Secrets; native/core/secrets.cpp has the rules.
def mask_secrets(text: str, /) -> str: ...
def find_secrets(data: bytes, /) -> list[tuple[int, int]]:
    """Where each secret starts and ends."""

# For graph engines. writer/engine_events.py has the typed form.
def emit_rows(table: int, feature: int, rows: object, /) -> None:
    """From a buffer of 64-bit integers, eight to an event: track, start and the six fields."""

def cover_spans(duration: int, /) -> None:
    """Takes time out of the self time of this thread's open spans, for a span that is handed over later."""

def read_xline(line: memoryview, stats: bytes, /) -> tuple[int, bytes, int, bool, bytes]:
    """An XLA line's id, name and start, whether it is whole, and a row of int64 for each event.

    A row has the kind, offset and duration, the event's place in `line` and its size, and then each of the
    stats: an integer, a hash of any other value, or the least int64 if the event lacks it.
    """

def intercept_calls(kind: type, before: Callable[..., Any], after: Callable[[Any, Any], object], /) -> None:
    """One type at a time. If `before(callee, args, kwargs)` gives a value, `after(it, result)` follows."""

def intercept_only_phases(on: bool, /) -> None:
    """Then a callee that `name_object` has named makes its phase natively, and gets no callbacks."""

def intercepted_call() -> tuple[Any, tuple[Any, ...], dict[str, Any] | None] | None:
    """The callee and arguments of the call that this thread is in. Calls inside it are not intercepted."""

def stop_intercepting() -> None: ...
def read_mxnet_log(text: bytes | mmap, /) -> tuple[list[tuple[str, str]], bytes, bytes]:
    """The members of `Entries` in probes/mxnet/engine_log.py."""

def trace_text(
    table: int, columns: bytes, members: list[bytes], names: list[bytes], paired: bool, /
) -> bytes:
    """Chrome events, each after a comma. profiler/follower.py says what the lists hold."""

# Phases and steps.
def begin_phase(phase: int, name: int, in_graph: bool, in_operator: bool, /) -> None:
    """`in_graph` makes PyTorch operators inside it graph operators; `in_operator` is for the sampler."""

def set_tensor_type(kind: type, is_overridden: Callable[[], bool], /) -> None:
    """Inputs of this type have their shapes recorded, except while `is_overridden()` is true."""

def set_tensor_reader(function: int, without_overrides: type, /) -> None:
    """Reads them through the PyTorch probe instead, whatever is overridden."""

def set_array_type(kind: type, /) -> None: ...
def show_inputs_after(calls: int, callback: Callable[[tuple[Any, ...]], object] | None, /) -> None:
    """Calls it once with a model's first arrays. Only calls that may have tokens or a mask count."""

def show_large_inputs(callback: Callable[[Any], object] | None, /) -> None:
    """Calls it with each input tensor of a model that has a quarter of a million elements or more."""

def end_phase(*inputs: object) -> None: ...
def timing_light_runs(method: object, names: dict[int, int], otherwise: object, /) -> Callable[..., Any]: ...
def mark_step() -> None: ...
def restart_steps(on_alarm: Callable[[int, bool], object] | None, /) -> None:
    """`on_alarm(done, miscounted)`: the latter when a better kind of step replaces the one counted so far."""

def set_step_alarm(done: int, /) -> None: ...
def call_after_steps(count: int, callback: Callable[[], object], /) -> None:
    """Calls it once, unrecorded, on the thread that ends that step. `restart_steps` forgets it."""

def step_bands() -> list[tuple[int, int, int, int, int]]: ...
def newest_steps(count: int, /) -> bytes:
    """Five 64-bit integers each: its nanoseconds, and those of data, forward, backward and optimizer."""

def steps_done() -> int:
    """The number that `--steps` goes by. It stands still while a later optimizer or model catches up."""

def steps_ended() -> int:
    """Rises by one with each step."""

def source_of_steps() -> int:
    """The name of the optimizer, model or mark that ended the latest step."""

def is_step_cut_short() -> bool: ...
def steps_in_several_threads() -> bool: ...
def note_training() -> None: ...
def on_collection(stage: str, info: dict[str, int], /) -> None: ...

# Watching calls of Python functions; native/python/watch.h says how, and which calls are seen.
def watch(function: object, phase: int, name: int, describe: Callable[[Any], object] | None, /) -> None:
    """`describe` gets the call's first argument, until `name_object` has named that."""

def watch_modules(function: object, describe: Callable[[Any, Any], object], /) -> None: ...
def watch_arguments(function: object, callback: Callable[[tuple[object, ...]], object], /) -> None:
    """`callback` gets the positional arguments before each call, until `unwatch`."""

def unwatch(function: object, /) -> None: ...
def name_object(subject: object, module: int, phase_name: int, drives_steps: bool, /) -> None: ...
def forget_objects() -> None: ...
def unrecorded(callback: Callable[[], object], /) -> None:
    """Calls it unseen by tracers, by our own probes and by torch.compile. Its time is marked as ours."""

def mark_delay(start: int, /) -> None:
    """Says that opscope has held the program up since then."""

def set_frame_evaluator_swap(swap: Callable[[Any], object], /) -> None: ...

# Who waits for whom.
def watch_handoff(function: object, role: str, /) -> None:
    """Records its calls as waits, until `unwatch`. native/python/handoffs.cpp lists the roles."""

def watch_method(method: object, role: Literal["acquire", "release", "put", "get"], /) -> None:
    """The same for a method of a lock or of `SimpleQueue`, which are written in C."""

def unwatch_method(method: object, /) -> None: ...
def watch_event_loops(
    task_types: tuple[type, ...], make_handle: object, run_handle: object, run_forever: object, /
) -> None:
    """Until `unwatch` of the three functions."""

def following_callbacks(call_soon: object, is_for_any_thread: bool, /) -> object:
    """A method to put in place of a compiled loop's, which does the same for the callbacks that it gets."""

def time_unread(connection: object, /) -> int:
    """Since its last byte reached this host, to a tick of the kernel's clock. 0 if it is not on TCP."""

def describing_collectives(method: object, describe: Callable[[tuple[Any, ...]], object], /) -> object:
    """A method that has no frame of its own. It shows `describe` its arguments, and then calls `method`."""

def describe_next_collective(detail: int, /) -> None:
    """`describe` calls this to give the collective its detail."""

# How processes and threads start and end.
def watch_exits(
    on_leaving: Callable[[object], object],
    on_asking: Callable[[object], object],
    on_printing: Callable[[], object],
    /,
) -> None:
    """The callbacks run before `os._exit`, at `sys.exit` or a SystemExit, and at `print` in an `except`."""

def unwatch_exits() -> None: ...
def take_exits() -> list[tuple[bool, int, int, int]]:
    """For each process that was reaped (True) or signalled (False): its pid, status or signal, and time."""

def note_status_at_exit(notes_file: bytes, /) -> None: ...
def watch_thread_starts(bootstrap: object, on_traced_start: Callable[[], object], /) -> None:
    """Names each new thread. The callback runs on it if Python calls are traced."""

def watch_thread_errors(report_type: type, on_error: Callable[[], object] | None, /) -> None: ...

# PyTorch's graphs; native/core/graphs.h says how their operators find their layers.
def watch_graphs(function: object, /) -> None:
    """Its first argument is the graph. It stays watched, but is left alone while nothing describes graphs."""

def describe_graphs_with(describe: Callable[[Any, Any, Any, list[object]], object] | None, /) -> None:
    """Gets a graph, its inputs, its calling module, and a list for a plan and whether to keep that."""

def plan_graph(
    name: int,
    sites: list[tuple[int, int, list[tuple[int, int, bool]]]],
    codes: list[tuple[CodeType, list[int]]],
    /,
) -> object: ...
def timed_kernel(kernel: _Function, name: bytes, /) -> _Function: ...
def begin_compiled_call(phase_name: int, unfused: bool, /) -> None: ...
def end_compiled_call() -> None: ...
def begin_compiling(phase_name: int, span_name: int, /) -> None: ...
def end_compiling() -> None: ...

# For a tracer that works in windows and hands over its events afterwards.
def keep_context_log(on: bool, /) -> None: ...
def take_context_log() -> bytes: ...
def interrupt_main_thread(callback: Callable[[], object], /) -> None:
    """Calls it between two instructions, unless that thread is in a graph, a compiler or our own code."""

# Tensors.
def probe_api_address() -> int: ...
def label_tensor(address: int, size: int, device: int, role: int, layer: int, /) -> None: ...
def forget_tensor(address: int, /) -> None: ...
def live_tensors(born_from: int, least_bytes: int, /) -> tuple[int, list[tuple[int, int, int, int]]]:
    """Each one's address, time of allocation, bytes and frame. Of more than about 8,000, a fair sample."""

def live_tensor(address: int, /) -> tuple[int, int, int, int] | None: ...
def tensor_count() -> int:
    """Includes the small tensors of light steps, which the two functions above leave out."""

def tensor_bytes() -> int: ...
def use_meter(action: int, /) -> tuple[int, int, int, int, float]: ...

# Python stacks, calls and memory.
def set_origins(prefixes: dict[str, int], /) -> None: ...
def origin_of(file: str, /) -> int: ...
def referents(value: object, most: int, /) -> list[object]:
    """The first of what `gc.get_referents` gives, without visiting the rest."""

def frame_variables(frame: FrameType, /) -> dict[str, object]:
    """Unlike `f_locals`, leaves no copy in the frame that would keep the values alive."""

def set_sampling(on: bool, /) -> bool: ...
def set_sample_period(nanoseconds: int, /) -> None: ...
def sample_cost() -> int: ...
def set_profile_hook(on: bool, /) -> int: ...  # before Python 3.12
def on_python_call(*event: object) -> None: ...  # these four from Python 3.12
def on_python_return(*event: object) -> None: ...
def on_builtin_call(*event: object) -> None: ...
def on_builtin_return(*event: object) -> None: ...
def end_open_calls() -> None: ...
def set_payer(code: CodeType, /) -> None: ...
def set_heap_tracing(on: bool, /) -> None: ...
def set_array_tracing(numpy_api: object, on: bool, /) -> None: ...
def report_heap(everything: bool, /) -> None: ...
def reset_heap() -> None: ...

# The GPU recorder; native/gpu/tracer.h describes these. Numbers that they give are CUPTI's, with 0 for
# success.
def gpu_in_use() -> bool: ...
def gpu_subscribe(library: bytes, /) -> int: ...
def gpu_enable(is_late: bool, /) -> int: ...
def gpu_cut_sums() -> None: ...
def gpu_catch_up() -> None: ...
def gpu_release() -> None: ...
def gpu_set_flushing(on: bool, /) -> None: ...
def gpu_take_counts() -> tuple[int, int, int, int]:
    """Since the last call: work that arrived, dropped records, unfinished work, and empty graphs."""
