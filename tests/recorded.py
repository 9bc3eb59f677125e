"""Running small programs under opscope, and reading what they left."""

import textwrap
from collections import Counter
from types import SimpleNamespace

from support import cli

import opscope


def write(folder, source, name="program.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def record(folder, source, *options, arguments=(), **run_options):
    """Runs `source` under `opscope run`. Gives the finished process with `capture` added."""
    script, capture = write(folder, source), folder / "out.opscope"
    done = cli("run", "--quiet", "-o", capture, *options, script, *arguments, cwd=folder, **run_options)
    return SimpleNamespace(**vars(done), capture=capture)


def rows(source, by="name"):
    return {row["name"]: row for row in opscope.load(source).stats(by)}


def counts(source):
    return {name: row["count"] for name, row in rows(source).items()}


def spans_by_process(source):
    """For each process, how many spans of each name it has."""
    store = opscope.load(source).store
    found = {process: Counter() for process in store.dimensions.processes}
    query = "SELECT process, name, count(*) FROM spans JOIN tracks ON track = tracks.id GROUP BY ALL"
    for process, name, count in store.rows(query):
        found[store.dimensions.processes[process]][store.dimensions.names[name].name] += count
    return found


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
