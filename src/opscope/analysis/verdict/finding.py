"""One problem, with its place, evidence and advice."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opscope.analysis.run.where import Where
from opscope.analysis.verdict.budget.next_limits import Limit

Side = Literal["before", "after"]


@dataclass(frozen=True)
class Finding:
    kind: str
    share: float  # of the steady time; for memory, of what is alive
    cause: str  # one sentence
    evidence: str
    advice: str
    where: Where = field(default_factory=Where)
    figures: dict[str, Any] = field(default_factory=dict)  # further JSON keys, such as `bytes_per_step`
    gain: float | None = None  # the share of the steady time that a fix would save
    is_at_most: bool = False  # the gain assumes that the work vanishes
    wall_gain: float | None = None  # the same gain as a share of the whole run
    next_limits: list[Limit] = field(default_factory=list)
    loop: Side | None = None  # it is in a loop on that side of the steps, and its shares are of that loop

    @property
    def is_ending(self) -> bool:
        return self.kind in ("hang", "out-of-memory", "crash")

    @property
    def joint_gain(self) -> float | None:
        """Of fixing its next limits too."""
        return self.next_limits[-1].joint_gain if self.next_limits else None

    @property
    def fixed_with(self) -> str:
        return " and ".join(limit.where.function or "" for limit in self.next_limits)

    def to_json(self) -> dict[str, Any]:
        prose = {"cause": self.cause, "evidence": self.evidence, "advice": self.advice}
        shares = {
            "share": self.share,
            "gain": self.gain,
            "gain_is_at_most": self.is_at_most,
            "wall_gain": self.wall_gain,
            "next_limits": [limit.to_json() for limit in self.next_limits],
            "loop": self.loop,
        }
        return {"kind": self.kind, **shares, **prose, "where": self.where._asdict(), **self.figures}
