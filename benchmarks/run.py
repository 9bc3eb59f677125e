"""Runs the benchmarks and prints one Markdown table. Each topic gets a process of its own."""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Measure

TOPICS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def table_row(measure: Measure) -> str:
    limits = [("at most", measure.at_most), ("at least", measure.at_least)]
    target = ", ".join(f"{words} {limit:g}{measure.unit}" for words, limit in limits if limit is not None)
    value = f"{measure.value:,.0f}" if measure.value >= 100 else f"{measure.value:.3g}"
    verdict = "" if measure.met else " **missed**"
    return f"| {measure.title} | {target} | {value}{measure.unit}{verdict} | {measure.evidence} |"


def run_topic(topic: str, scale: float) -> list[Measure]:
    with tempfile.NamedTemporaryFile("r") as results:
        command = [sys.executable, __file__, topic, "--scale", str(scale), "--into", results.name]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return [Measure(**fields) for fields in json.load(results)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)}; by default all")
    parser.add_argument(
        "--scale", type=float, default=1, help="below 1, a quick run whose figures mean little"
    )
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(unknown)}")
    if arguments.into:
        measures = importlib.import_module(f"bench_{arguments.topics[0]}").measure(arguments.scale)
        arguments.into.write_text(json.dumps([dataclasses.asdict(measure) for measure in measures]))
        return 0

    print("| Measure | Target | Result | Behind it |\n|---|---|---|---|", flush=True)
    failed = False
    for topic in arguments.topics or TOPICS:
        try:
            print(*map(table_row, run_topic(topic, arguments.scale)), sep="\n", flush=True)
        except subprocess.CalledProcessError:
            print(f"| {topic} | | **did not run** | |", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
