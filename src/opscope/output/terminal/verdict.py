"""The verdict on a recording, for a person to read and for a program to use."""

import math
import shlex
from collections import defaultdict
from collections.abc import Mapping

from opscope.analysis.hardware.peaks import stated_peaks
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.entry import Cause
from opscope.analysis.verdict.explain import explain, what_if
from opscope.analysis.verdict.explanation import BudgetRow, Explanation, WallRow
from opscope.analysis.verdict.finding import Finding
from opscope.output.terminal.answer import Answer
from opscope.output.terminal.grid import Column, shorten
from opscope.output.terminal.table import source_warnings
from opscope.output.terminal.terminal import Section
from opscope.reading.tables.store import Store
from opscope.units import counted, format_share, format_time

_BRIEF_FINDINGS, _LONGEST_FAILURE = 2, 300
LEAST_SHOWN, _LEAST_IN_BRIEF = 0.005, 0.05  # shares of the budget
_VIEW_OF_KIND = {
    **dict.fromkeys(("memory-growth", "out-of-memory", "unused-graph"), "memory"),
    **dict.fromkeys(("straggler", "imbalance", "pipeline-bubble", "exposed-communication"), "rank"),
    **dict.fromkeys(("slow-kernel", "precision", "padding", "float64", "copied-arguments"), "shape"),
    **dict.fromkeys(("device-idle", "device-copies"), "device"),
    **dict.fromkeys(("evaluation", "checkpointing"), "stage"),
    **dict.fromkeys(("slowdown", "recompilation"), "step"),
    "unfused-operators": "type",
    "queueing": "request",
}


class Verdict(Answer):
    """The keys of `opscope explain --format json`, also as attributes. It prints as that command does."""

    def __init__(self, store: Store, speedups: Mapping[str, float] | None = None) -> None:
        stated_peaks()  # a mistake in them is bad input, and not a part that failed
        self._explanation = explain(store)
        self.complete = store.complete
        self.verdict = self._explanation.verdict
        self.headline = self._explanation.headline
        self.exit_status = self._explanation.exit_status
        self.steps = self._explanation.steps
        self.findings = [
            own.to_json() | {"command": _command(store, own)} for own in self._explanation.findings
        ]
        self.budget = [row.to_json() for row in self._explanation.budget]
        self.budget_steps = self._explanation.budget_steps
        self.step_us = self._explanation.step_us
        self.mfu = self._explanation.mfu
        self.wall = [row.to_json() for row in self._explanation.wall]
        self.wall_us = self._explanation.wall_us
        self.padding_share = self._explanation.padding_share
        self.compiled_share = self._explanation.compiled_share
        self.joint_gain = self._explanation.joint_gain
        self.latency = self._explanation.latency and self._explanation.latency.to_json()
        self.observations = self._explanation.observations
        self.failed_parts = [failure.part for failure in self._explanation.failures]
        self._speedups = speedups or {}
        self._prediction = what_if(store, speedups) if speedups else None
        if self._prediction:
            self.what_if = self._prediction._asdict()
        self.warnings = list(dict.fromkeys([*source_warnings(store), *self._explanation.warnings]))

    def without_warnings(self) -> list[Section]:
        sections = _verdict_sections(self._explanation)
        if self._prediction:
            changes = " and ".join(
                f"{name} were {factor:g}x as fast" if factor < math.inf else f"{name} took no time"
                for name, factor in self._speedups.items()
            )
            step, gain = format_time(self._prediction.step_us), self._prediction.gain
            change = f"{format_share(abs(gain))} {'less' if gain >= 0 else 'more'}"
            sections.append(Section(f"If {changes}, a step would take {step}: {change}."))
        return sections


def _command(store: Store, finding: Finding) -> str:
    """The command line that shows more about the finding."""
    view = _VIEW_OF_KIND.get(finding.kind) or (
        "layer" if finding.where.layer else "line" if finding.where.line else "name"
    )
    words = ["stats", "--by", view] if finding.kind not in ("hang", "crash") else ["report"]
    return shlex.join(
        ["opscope", words[0], *(f"./{own}" if own[:1] == "-" else own for own in store.sources), *words[1:]]
    )


def _verdict_sections(explanation: Explanation) -> list[Section]:
    findings = (
        Section(
            f"{number}. {finding.kind}: {finding.cause}",
            notes=[
                *_where(finding),
                *_gain(finding),
                f"  Evidence: {finding.evidence}",
                f"  Try: {finding.advice}",
            ],
        )
        for number, finding in enumerate(explanation.findings, 1)
    )
    columns: list[Column[BudgetRow]] = [
        Column("Cause", lambda row: row.cause, is_text=True),
        Column("Share", lambda row: format_share(row.share)),
        Column("Where", lambda row: str(row.where), is_text=True, room=70),
    ]
    rows = [row for row in explanation.budget if row.share >= LEAST_SHOWN]
    mfu = (
        [f"MFU: a step reaches {format_share(explanation.mfu)} of the peak FLOP/s."]
        if explanation.mfu
        else []
    )
    budget = Section(budget_title(explanation), columns, rows) if rows else Section()
    return [
        Section(explanation.headline),
        *findings,
        _latency_section(explanation) if explanation.latency else budget,
        _wall_section(explanation),
        Section(notes=[*mfu, *_compiled(explanation), *explanation.observations]),
    ]


def compared(explanation: Explanation) -> list[tuple[BudgetRow, float, float]]:
    """Each row of a server's budget, with its microseconds in a typical request and in one of the slowest."""
    latency = explanation.latency
    assert latency

    def time(row: BudgetRow, rows: list[BudgetRow], whole: float) -> float:
        return whole * sum(
            own.share for own in rows if (own.cause, own.where[:2]) == (row.cause, row.where[:2])
        )

    merged: dict[object, BudgetRow] = {}
    for row in explanation.budget:
        first = merged.setdefault((row.cause, row.where[:2]), row._replace(share=0))
        merged[row.cause, row.where[:2]] = first._replace(share=first.share + row.share)
    found = [
        (row, time(row, latency.median, latency.median_us), time(row, latency.slowest, latency.slowest_us))
        for row in merged.values()
    ]
    return [own for own in found if max(own[0].share, own[2] / latency.slowest_us) >= 2 * LEAST_SHOWN]


def _latency_section(explanation: Explanation) -> Section:
    columns: list[Column[tuple[BudgetRow, float, float]]] = [
        Column("Cause", lambda row: row[0].cause, is_text=True),
        Column("Share", lambda row: format_share(row[0].share)),
        Column("Median", lambda row: format_time(row[1])),
        Column("Slowest 5%", lambda row: format_time(row[2])),
        Column("Where", lambda row: str(row[0].where), is_text=True, room=70),
    ]
    return Section(budget_title(explanation), columns, compared(explanation))


def _wall_section(explanation: Explanation) -> Section:
    columns: list[Column[WallRow]] = [
        Column("Stage", lambda row: row.stage, is_text=True),
        Column("Share", lambda row: format_share(row.share)),
        Column("Where", lambda row: str(row.where), is_text=True, room=70),
    ]
    rows = [row for row in explanation.wall if row.share >= LEAST_SHOWN]
    return Section(wall_title(explanation), columns, rows) if rows[1:] else Section()


def wall_title(explanation: Explanation) -> str:
    return f"The whole run, {format_time(explanation.wall_us or 0)}"


def _compiled(explanation: Explanation) -> list[str]:
    is_said = any("compiled_share" in finding.figures for finding in explanation.findings)
    if explanation.compiled_share is None or is_said:
        return []
    return [f"Compiled graphs run for {format_share(explanation.compiled_share)} of the steady time."]


def _brief_wall(explanation: Explanation) -> list[str]:
    shares: defaultdict[str, float] = defaultdict(float)
    for row in explanation.wall:
        shares[row.stage] += row.share
    parts = []
    for stage, share in shares.items():
        named = [row for row in explanation.wall if row.stage == stage and row.where.function]
        inside = ", ".join(
            f"{row.where.function} {row.share:.0%}" for row in named[:2] if row.share >= _LEAST_IN_BRIEF
        )
        parts += (
            [f"{stage} {share:.0%}" + (f" ({inside})" if inside else "")] if share >= _LEAST_IN_BRIEF else []
        )
    return [f"{wall_title(explanation)}: {', '.join(parts)}."] if parts[1:] else []


def saving(finding: Finding) -> str:
    """What a fix saves, as a share of the steady time and, where that differs, of the whole run."""
    gain = finding.gain or 0
    is_other = finding.wall_gain is not None and gain - finding.wall_gain >= _LEAST_IN_BRIEF
    whole = "that loop" if finding.loop else "a step"
    of_run = f" of {whole}, which is {finding.wall_gain:.0%} of this run" if is_other else ""
    alone = f"{'up to' if finding.is_at_most else 'about'} {gain:.0%}{of_run}"
    if not finding.joint_gain:
        return alone
    return f"{alone}. With {finding.fixed_with} fixed too, up to {finding.joint_gain:.0%} of {whole}"


def budget_title(explanation: Explanation) -> str:
    if latency := explanation.latency:
        requests = counted(latency.requests, "request")
        return f"Where the time went, in {requests} of {format_time(latency.mean_us)} on average"
    if explanation.step_us is None:
        return "Where the time went, from the first operator to the last"
    steps = counted(explanation.budget_steps, "steady step")
    return f"Where the time went, in {steps} of {format_time(explanation.step_us)} on average"


def brief_verdict(explanation: Explanation) -> Section:
    """For the head of a summary: the largest findings, what to try first, and the budget in a line."""
    shares: defaultdict[str, float] = defaultdict(float)
    for row in explanation.budget:
        shares[row.cause] += row.share
    places = {
        row.cause: row.where.function for row in reversed(explanation.budget) if row.share >= _LEAST_IN_BRIEF
    }
    parts = [
        f"{cause} {share:.0%}" + (f" ({places[cause]})" if places.get(cause) else "")
        for cause, share in sorted(shares.items(), key=lambda item: -item[1])
        if share >= _LEAST_IN_BRIEF
    ]
    budget = [f"Time: {', '.join(parts)}."] if parts[bool(explanation.findings) :] else []
    budget += _brief_wall(explanation)
    if shares[Cause.CPU.value] >= thresholds.LEAST_GAIN:
        budget.append("The machine was busy with other work: record again when it is not.")
    budget += map(str, explanation.failures)
    failures = explanation.other_failures
    budget[:0] = [f"Also, {shorten(own, _LONGEST_FAILURE)}" for own in failures[:_BRIEF_FINDINGS]]
    if not explanation.findings:
        return Section(explanation.headline, notes=[*budget, *explanation.next_steps])
    first, *others = explanation.findings
    evidence = [f"  {first.evidence}"] if first.is_ending else []
    notes = [*_where(first), *evidence, f"  Try: {first.advice}"]
    for finding in others[: _BRIEF_FINDINGS - 1]:
        notes += [f"Also {finding.kind}: {finding.cause}", *_where(finding)]
    if hidden := others[_BRIEF_FINDINGS - 1 :]:
        notes.append(f"`opscope explain` has {counted(len(hidden), 'more finding')}.")
    if explanation.joint_gain:
        notes.append(f"Fixing them together saves up to {explanation.joint_gain:.0%}.")
    saves = f" A fix saves {saving(first)}." if first.gain or first.joint_gain else ""
    return Section(
        f"Verdict: {first.kind}. {first.cause}{saves} {explanation.remark}".rstrip(), notes=notes + budget
    )


def _where(finding: Finding) -> list[str]:
    return [f"  Where: {place}"] if (place := str(finding.where)) else []


def _gain(finding: Finding) -> list[str]:
    return [f"  Gain: {saving(finding)}"] if finding.gain or finding.joint_gain else []
