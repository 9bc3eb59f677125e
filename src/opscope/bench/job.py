"""What the runner and a case's process tell each other, through files."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

from opscope.bench.case import Case

_JOB = "job.pickle"
_OUTCOME = "outcome.pickle"


class Job(NamedTuple):
    case: Case
    scratch: Path  # a private folder, which goes when the case ends
    capture: Path
    graph: Path

    @property
    def onnx_path(self) -> str:
        network = self.case.network
        return network.model if network.source == "onnx" else str(self.scratch / "model.onnx")

    def save(self) -> None:
        (self.scratch / _JOB).write_bytes(pickle.dumps(self))

    @staticmethod
    def load(scratch: str) -> "Job":
        job: Job = pickle.loads(Path(scratch, _JOB).read_bytes())
        return job

    def report(self, **facts: Any) -> None:
        """Add to the outcome at once, so that a later crash does not take these facts with it."""
        unfinished = self.scratch / "unfinished"
        unfinished.write_bytes(pickle.dumps(self.outcome() | facts))
        unfinished.replace(self.scratch / _OUTCOME)

    def outcome(self) -> dict[str, Any]:
        path = self.scratch / _OUTCOME
        return dict(pickle.loads(path.read_bytes())) if path.exists() else {}
