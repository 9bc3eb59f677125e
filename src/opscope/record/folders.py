"""Makes the folders of a capture, never at the cost of an earlier one."""

import contextlib
import itertools
import json
import os
import sys

from opscope import __version__
from opscope.capture.format import (
    CAPTURE_FILE,
    CONTROL_FILE,
    PROCESS_FILE,
    STATE_FILE,
    VERSION,
    is_running,
    read_object,
    start_ticks,
)
from opscope.errors import OpscopeError
from opscope.recorder import notes

SUFFIX = ".opscope"

_RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def launcher_rank() -> tuple[int, int] | None:
    """This process's rank and the job's size, where a launcher has said."""
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and (names[0] == "RANK" or int(size) > 1):
            return int(rank), int(size)
    return None


def create_capture(path: str | os.PathLike[str] | None, stem: str, overwrite: bool = False) -> str:
    """The absolute path of a capture that is ready to record into. Without `path`, the first free name."""
    folder = os.path.abspath(f"{stem}{SUFFIX}" if path is None else os.path.expanduser(path))
    try:
        if overwrite and os.path.isfile(os.path.join(folder, CAPTURE_FILE)) and not _is_our_job(folder):
            _empty_capture(folder)
        for number in itertools.count(2):
            if _claim(folder):
                return folder
            if path is not None:
                break
            folder = os.path.abspath(f"{stem}-{number}{SUFFIX}")
    except OSError as error:
        raise OpscopeError(
            f"cannot write a capture to {folder}: {error.strerror}. Choose another path."
        ) from None
    if os.path.isfile(os.path.join(folder, CAPTURE_FILE)):
        raise OpscopeError(
            f"{folder} holds an earlier capture. Choose another path, or ask to --overwrite it."
        )
    raise OpscopeError(f"{folder} exists and is no capture. Choose a new or empty folder.")


def _claim(folder: str) -> bool:
    if os.path.lexists(folder) and not os.path.isdir(folder):
        return False
    os.makedirs(folder, exist_ok=True)
    rank = launcher_rank()
    if os.listdir(folder) and not _is_our_job(folder):
        return False
    if rank is not None:
        # Each rank takes its own seat, so the ranks of one job share a capture and those of the next do not.
        return (
            _create(os.path.join(folder, f"rank-{rank[0]}"), "") and _write_capture_file(folder) is not None
        )
    return _write_capture_file(folder)


def _is_our_job(folder: str) -> bool:
    rank, names = launcher_rank(), os.listdir(folder)
    if rank is None or f"rank-{rank[0]}" in names:
        return False
    return any(name.removeprefix("rank-").isdecimal() and name.startswith("rank-") for name in names)


def _write_capture_file(folder: str) -> bool:
    return _create(os.path.join(folder, CAPTURE_FILE), json.dumps({"format": VERSION}) + "\n")


def _create(path: str, text: str) -> bool:
    try:
        with open(path, "x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _empty_capture(folder: str) -> None:
    import shutil

    names = os.listdir(folder)
    processes = [name for name in names if os.path.isfile(os.path.join(folder, name, PROCESS_FILE))]
    if strangers := [
        n for n in names if n not in (*processes, CAPTURE_FILE, CONTROL_FILE) and not n.startswith("rank-")
    ]:
        raise OpscopeError(
            f"{folder} also holds {strangers[0]}, which opscope did not write. Move that out first."
        )
    for name in processes:
        closed = read_object(os.path.join(folder, name, STATE_FILE)).get("state") == "closed"
        if not closed and is_running(read_object(os.path.join(folder, name, PROCESS_FILE))):
            raise OpscopeError(f"a running program is recording into {folder}. Choose another path.")
    for name in names:
        path = os.path.join(folder, name)
        shutil.rmtree(path) if name in processes else os.unlink(path)


def program_label() -> str:
    """What a person would call this Python program: "train.py", or the module after `-m`."""
    arguments = sys.orig_argv[1:]
    for index, argument in enumerate(arguments):
        if argument == "-m" and arguments[index + 1 :]:
            return arguments[index + 1]
        if argument == "-c":
            break
        if not argument.startswith("-") and arguments[index - 1 : index] not in (["-W"], ["-X"]):
            return os.path.basename(argument.rstrip("/"))
    return "python"


def take_place_after_exec(capture: str, parent: str | None) -> str | None:
    """This process's true parent. If `parent` is this very process before `exec`, it is marked as ended."""
    if parent is None:
        return None
    facts = read_object(os.path.join(capture, parent, PROCESS_FILE))
    if facts.get("pid") != os.getpid() or not is_running(facts):
        return parent
    notes.append(os.path.join(capture, parent), json.dumps({"note": "process", "replaced": True}))
    return facts.get("parent")


def create_process_folder(capture: str, parent: str | None, facts: dict[str, object]) -> str:
    host, pid = os.uname().nodename, os.getpid()
    # Ids repeat: a process may replace itself, and containers number their processes alike.
    folder = os.path.join(capture, f"{host.replace('/', '_')}-{pid}-{os.urandom(3).hex()}")
    rank, world_size = launcher_rank() or (None, None)
    description = {
        "format": VERSION,
        "label": program_label() if parent is None else f"process {pid}",
        "command": sys.orig_argv,
        "host": host,
        "pid": pid,
        "start_ticks": start_ticks(pid),
        "parent": parent,
        "rank": rank,
        "world_size": world_size,
        "cpus": len(os.sched_getaffinity(0)),
        "versions": {"opscope": __version__, "python": sys.version.split()[0]},
        **facts,
    }
    os.mkdir(folder)
    # Renamed into place, so that a live reader sees all of it or none.
    unfinished = os.path.join(folder, "process.new")
    try:
        _create(unfinished, json.dumps(description, indent=1) + "\n")
        os.rename(unfinished, os.path.join(folder, PROCESS_FILE))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
            os.rmdir(folder)
        raise
    return folder
