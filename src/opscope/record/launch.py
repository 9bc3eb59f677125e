"""Runs a program so that, seen from outside, opscope's process behaves as the program would have."""

import contextlib
import ctypes
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import NoReturn

from opscope.errors import OpscopeError

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
    signal.SIGABRT,
}
_WITNESS_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


def resolve_command(program: list[str], as_module: bool) -> list[str]:
    if not program:
        raise OpscopeError("say what to run: a script, `-m module`, or `-- command`.")
    target = program[0]
    if as_module:
        return [sys.executable, "-m", *program]
    looks_like_python = target.endswith((".py", ".pyc", ".pyz"))
    if shutil.which(target) and not (looks_like_python and os.path.exists(target)):
        return program
    if os.path.exists(target):
        return [sys.executable, *program]
    # The tools of a virtual environment that was never activated, such as torchrun, lie beside its Python.
    if beside := shutil.which(target, path=os.path.dirname(sys.executable)):
        return [beside, *program[1:]]
    raise OpscopeError(
        f"there is no {'script' if looks_like_python else 'script or command'} {target!r}. Check the path."
    )


def run_program(command: list[str], environment: Mapping[str, str]) -> int:
    """Its return code, negative for a signal. Signals sent to us alone are passed on to it."""
    awaited = _FORWARDED | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, its exit status would be lost

    def prepare() -> None:
        die_with_parent()
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    witness = _Witness()
    try:
        try:
            program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            raise OpscopeError(f"cannot start {command[0]}: {error.strerror}.") from None
        while program.poll() is None:
            number = signal.sigwait(awaited)
            if number != signal.SIGCHLD and not witness.also_got(number):
                program.send_signal(number)
        return program.returncode
    finally:
        witness.dismiss()
        while signal.sigtimedwait(awaited, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_as(returncode: int) -> NoReturn:
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's own
        with contextlib.suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    sys.exit(returncode if returncode >= 0 else 128 - returncode)


def die_with_parent() -> None:
    """SIGKILL cannot be passed on, so the kernel does it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


class _Witness:
    """An idle process in our group. A signal that it gets too, such as Ctrl-C, has reached the program."""

    def __init__(self) -> None:
        self._reports, report = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                die_with_parent()
                os.closerange(0, report)
                while True:
                    os.write(report, bytes([signal.sigwait(_FORWARDED)]))
            finally:
                os._exit(0)
        os.close(report)
        self._unmatched = bytearray()

    def also_got(self, number: int) -> bool:
        while number not in self._unmatched:
            ready = select.select([self._reports], [], [], _WITNESS_SECONDS)[0]
            if not (report := ready and os.read(self._reports, 64)):
                return False
            self._unmatched += report
        self._unmatched = self._unmatched.replace(bytes([number]), b"")
        return True

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._reports)
