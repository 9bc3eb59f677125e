"""`out_dir`: a new folder for every run, and beside them a copy of the latest results."""

import contextlib
import hashlib
import itertools
import os
import re
from pathlib import Path

from opscope.errors import OpscopeError, notice

RESULTS = ("results.json", "results.csv")
_RECEIPT = ".opscope-bench"  # digests of the copies, which tell ours from files that the user made or changed


def create_run(out_dir: Path) -> Path:
    try:
        for name in RESULTS:
            if not _may_replace(out_dir / name):
                raise OpscopeError(
                    f"{out_dir / name} was not written by opscope bench, or was changed since. "
                    "Move it away, or choose another out_dir."
                )
        out_dir.mkdir(parents=True, exist_ok=True)
        taken = [int(found[1]) for name in os.listdir(out_dir) if (found := re.fullmatch(r"run-(\d+)", name))]
        numbers = itertools.count(max(taken, default=0) + 1)
        while True:
            run = out_dir / f"run-{next(numbers)}"
            with contextlib.suppress(FileExistsError):
                run.mkdir()
                return run
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise OpscopeError(f"cannot write to {out_dir}: {reason}. Choose another out_dir.") from None


def publish(run: Path, name: str, text: str) -> None:
    """Write one of RESULTS into the run's folder, and over the copy in `out_dir`."""
    content, copy = text.encode(), run.parent / name
    try:
        _replace(run / name, content, run)
        if not _may_replace(copy):
            notice(f"{copy} was changed, and stays as it is. This run's results are in {run}.")
            return
        with (run.parent / _RECEIPT).open("a") as receipt:
            receipt.write(_digest(content) + "\n")
        _replace(copy, content, run)
    except OSError as error:
        raise OpscopeError(f"cannot write {copy}: {error.strerror}. Choose another out_dir.") from None


def _may_replace(copy: Path) -> bool:
    if not os.path.lexists(copy):
        return True
    if not copy.is_file() or copy.is_symlink():
        return False
    content, receipt = copy.read_bytes(), copy.with_name(_RECEIPT)
    if receipt.is_file() and _digest(content) in receipt.read_text(errors="replace").split():
        return True
    # Copying out_dir with a wildcard loses the receipt.
    return any(
        own.is_file() and own.read_bytes() == content for own in copy.parent.glob(f"run-*/{copy.name}")
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace(path: Path, content: bytes, run: Path) -> None:
    unfinished = run / ".unfinished"
    unfinished.write_bytes(content)
    unfinished.replace(path)
