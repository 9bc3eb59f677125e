"""An idle process beside the program, which notes the signals that it gets.

A signal that reaches both `opscope run` and this process went to the whole group, as Ctrl-C does, so the
program has it already. `relay.py` runs this file's text in a bare interpreter, so it imports nothing of ours.
"""

import mmap
import os
import select
import signal
import time

# The shared memory is an array of doubles: when each signal was last seen, by its number, and then these.
CAUGHT_UP, PROGRAM, MIRRORING, SLOTS = range(signal.NSIG, signal.NSIG + 4)
_PERIOD, _LONGEST_PERIOD, _AGE_PER_PERIOD = 0.1, 1.0, 16  # it looks more rarely as the run goes on
_QUESTIONS = 2  # a pipe in the place of stderr, by which the relay asks it to catch up


def shared_slots(descriptor: int) -> "memoryview[float]":
    return memoryview(mmap.mmap(descriptor, 8 * SLOTS)).cast("d")


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"T"
    except (OSError, IndexError):
        return False


def _watch(shared: "memoryview[float]") -> None:
    def note(number: int, _frame: object) -> None:
        shared[number] = time.monotonic()

    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, note)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    relay, disagreements, is_stopped = os.getppid(), 0, False
    began = woke = time.monotonic()
    while os.getppid() == relay:
        now = shared[CAUGHT_UP] = time.monotonic()
        # This wakes the relay about once a second. It cannot wait with a timeout itself: if a stop outlasts
        # the timeout, `sigtimedwait` returns a made-up signal.
        if now - woke >= _LONGEST_PERIOD:
            woke = now
            os.kill(relay, signal.SIGCHLD)
        period = min(max((now - began) / _AGE_PER_PERIOD, _PERIOD), _LONGEST_PERIOD)
        if select.select([_QUESTIONS], [], [], _PERIOD if is_stopped else period)[0]:
            os.read(_QUESTIONS, 4096)
            continue
        # A stopped relay cannot act, so this keeps it and the program both stopped or both running.
        program, is_stopped = int(shared[PROGRAM]), _is_stopped(relay)
        disagree = program and is_stopped and not _is_stopped(program)
        disagreements = disagreements + 1 if disagree else 0
        if disagreements > 1 and shared[MIRRORING]:
            os.kill(relay, signal.SIGCONT)
        elif disagreements > 1:
            os.kill(program, signal.SIGSTOP)


if __name__ == "__main__":
    _watch(shared_slots(1))
