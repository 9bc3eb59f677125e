"""Where a page goes, and what it may replace."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from opscope.errors import OpscopeError
from opscope.exporters import replacing

_ENDINGS = re.compile(r"(\.(opscope|pt|trace|json|gz))+$", re.IGNORECASE)
_LONGEST_STEM = 200  # bytes, of the 255 that a file's name may have


def generator_tag(kind: str) -> str:
    return f'<meta name="generator" content="opscope {kind}">'


def source_name(source: str | os.PathLike[str]) -> str:
    return _ENDINGS.sub("", Path(os.path.abspath(source)).name) or "report"


def default_target(source: Path) -> Path:
    """NAME.html in the current folder, numbered if that would replace anything but an earlier report."""
    stem = os.fsencode(source_name(source))[:_LONGEST_STEM].decode(errors="ignore")
    names = (Path(f"{stem}-{number}.html" if number > 1 else f"{stem}.html") for number in itertools.count(1))
    return next(path for path in names if not os.path.lexists(path) or _is_report(path))


def check_target(path: Path, sources: Iterable[Path]) -> None:
    """Refuse, before any work, a place that cannot be written or that holds what is being read."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise OpscopeError(
            f"{path} is there already and is not a plain file. Name a file, as in report.html."
        )
    if not os.path.isdir(path.parent):
        raise OpscopeError(f"there is no folder {path.parent}. Create it, or choose another place.")
    if not os.path.exists(path) or _is_report(path):
        return
    target = Path(os.path.realpath(path))
    for source in filter(os.path.exists, sources):
        inside = Path(os.path.realpath(source)) in target.parents and target.suffix.lower() != ".html"
        if inside or target.samefile(source):
            raise OpscopeError(
                f"{path} is {'in one' if inside else 'one'} of the sources, and would be lost. "
                "Choose another name with -o."
            )


def write_page(page: str, path: Path) -> None:
    try:
        with replacing(path) as file:
            file.write(page.encode())
    except OSError as error:
        reason = error.strerror or error
        raise OpscopeError(f"cannot write {path}: {reason}. Choose another place with -o.") from error


def _is_report(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return generator_tag("report").encode() in file.read(200)
    except OSError:
        return False
