"""Stands between a program and whoever started it: passes signals on, and stops when the program stops."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opscope.recording.session import witness

EVERY_SIGNAL = signal.valid_signals()

# A scheduler signals a job's processes one by one, so the witness may get its copy this much later.
_SAME_SIGNAL_SECONDS = 0.05
_WITNESS_PATIENCE_SECONDS = 1.0
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_CLOSE_ON_EXEC = 1


class _Received(NamedTuple):
    number: int
    sender: int
    time: float


def _file_in_memory() -> int:
    """A Python that was built for old systems, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"witness", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Relay:
    """Every signal must be blocked while one exists."""

    def __init__(self, command: list[str]) -> None:
        self._waiting: deque[_Received] = deque()
        self._matched: dict[int, float] = {}
        self._program = 0
        # Both ends stay open, so that a witness that has gone cannot cause a SIGPIPE.
        self._questions = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with open(_file_in_memory(), "wb") as memory, open(witness.__file__, "rb") as source:
            memory.truncate(8 * witness.SLOTS)
            self._shared = witness.shared_slots(memory.fileno())
            # Its command line is like the program's, so that `pkill -f` finds both of them or neither.
            self._witness = subprocess.Popen(
                [sys.executable, "-IS", "-", *command], stdin=source, stdout=memory, stderr=self._questions[0]
            )

    def serve(self, program: int, when_idle: Callable[[], None]) -> int:
        """Until the program has ended. Gives its wait status. The witness wakes us for `when_idle`."""
        self._program = self._shared[witness.PROGRAM] = program
        while True:
            self._receive(wait=False)
            # A stop that is about to be undone must not be mirrored.
            resuming = any(received.number == signal.SIGCONT for received in self._waiting)
            changed, status = os.waitpid(program, os.WNOHANG | (0 if resuming else os.WUNTRACED))
            if changed and not os.WIFSTOPPED(status):
                self._take_terminal_back()
                return status
            if changed:
                self._follow_stop(os.WSTOPSIG(status))
            elif not self._waiting:
                when_idle()
                self._receive(wait=True)
            elif self._witness_has_caught_up(self._waiting[0]):
                self._pass_on(self._waiting.popleft())
            else:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._questions[1], b"?")
                time.sleep(0.005)

    def close(self) -> None:
        self._witness.kill()
        self._witness.wait()
        for end in self._questions:
            os.close(end)

    def _receive(self, wait: bool) -> None:
        got = signal.sigwaitinfo(EVERY_SIGNAL) if wait else signal.sigtimedwait(EVERY_SIGNAL, 0)
        while got:
            if got.si_signo != signal.SIGCHLD and got.si_pid != self._witness.pid:
                self._waiting.append(_Received(got.si_signo, got.si_pid, time.monotonic()))
            got = signal.sigtimedwait(EVERY_SIGNAL, 0)

    def _witness_has_caught_up(self, received: _Received) -> bool:
        return (
            self._witness_got(received)
            or self._shared[witness.CAUGHT_UP] > received.time + _SAME_SIGNAL_SECONDS
            or time.monotonic() > received.time + _WITNESS_PATIENCE_SECONDS
        )

    def _witness_got(self, received: _Received) -> bool:
        seen = self._shared[received.number]
        return seen > min(self._matched.get(received.number, 0), received.time - _SAME_SIGNAL_SECONDS)

    def _was_discarded(self, received: _Received) -> bool:
        """SIGCONT and the stop signals each discard a pending one of the other kind, so the witness may
        have lost its copy to a later one that went to the whole group."""
        opposites = _STOPS if received.number == signal.SIGCONT else {signal.SIGCONT}
        return received.number in {*_STOPS, signal.SIGCONT} and any(
            later.number in opposites and self._witness_got(later) for later in self._waiting
        )

    def _pass_on(self, received: _Received) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not self._witness_got(received) and not self._was_discarded(received):
                os.kill(os.getppid() if received.sender == self._program else self._program, received.number)
                return
            self._matched[received.number] = self._shared[received.number]
            if group := self._group_in_place_of_ours():
                os.killpg(group, received.number)

    def _group_in_place_of_ours(self) -> int | None:
        """The group that the program has made for itself, if without us it would have led ours.

        `os.setpgrp()` does nothing in a group's leader, so our group's signals should still reach it.
        """
        group = os.getpgid(self._program)
        return group if group != os.getpgrp() == os.getpid() else None

    def _follow_stop(self, number: int) -> None:
        group = self._group_in_place_of_ours()
        if group and number in (signal.SIGTTIN, signal.SIGTTOU) and _move_terminal(os.getpgrp(), group):
            os.killpg(group, signal.SIGCONT)
            return
        self._take_terminal_back()
        self._shared[witness.MIRRORING] = True
        if number != signal.SIGSTOP:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        self._shared[witness.MIRRORING] = False
        # The kernel ignores Ctrl-Z in a group that has no shell to resume it.
        if group and number == signal.SIGTSTP and signal.SIGCONT not in signal.sigpending():
            os.killpg(group, signal.SIGCONT)

    def _take_terminal_back(self) -> None:
        _move_terminal(self._program, os.getpgrp())


def _move_terminal(owner: int, successor: int) -> bool:
    with contextlib.suppress(OSError), _terminal() as terminal:
        if os.tcgetpgrp(terminal) == owner:
            os.tcsetpgrp(terminal, successor)
            return True
    return False


@contextlib.contextmanager
def _terminal() -> Iterator[int]:
    descriptor = os.open("/dev/tty", os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
