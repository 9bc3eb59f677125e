"""What `explain` answers with."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from opscope.units import format_location

Verdict = Literal["problems", "healthy", "not enough data"]


class Where(NamedTuple):
    """The place to look. None where one does not apply, or the recording cannot tell."""

    function: str | None = None
    file: str | None = None
    line: int | None = None
    layer: str | None = None
    rank: int | None = None
    holder: str | None = None  # the variable or attribute that keeps tensors alive

    def __str__(self) -> str:
        location = self.file and format_location(self.file, self.line)
        parts = [
            self.rank is not None and f"rank {self.rank}",
            self.layer and f"layer {self.layer}",
            f"{self.function} ({location})" if self.function and location else self.function or location,
            self.holder and f"held by {self.holder}",
        ]
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Finding:
    kind: str
    share: float  # of the steady step; for memory-growth, of the memory alive after the last step
    cause: str  # one sentence
    evidence: str
    advice: str
    where: Where = field(default_factory=Where)
    figures: dict[str, Any] = field(default_factory=dict)  # further JSON keys, such as `bytes_per_step`

    def to_json(self) -> dict[str, Any]:
        prose = {"cause": self.cause, "evidence": self.evidence, "advice": self.advice}
        return {
            "kind": self.kind,
            "share": self.share,
            **prose,
            "where": self.where._asdict(),
            **self.figures,
        }


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    headline: str  # the verdict in a sentence or two
    steps: int  # per rank, warm-up included
    findings: list[Finding] = field(default_factory=list)  # largest first
    warnings: list[str] = field(default_factory=list)  # what could not be checked, and why

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "headline": self.headline,
            "steps": self.steps,
            "findings": [finding.to_json() for finding in self.findings],
            "warnings": self.warnings,
        }
