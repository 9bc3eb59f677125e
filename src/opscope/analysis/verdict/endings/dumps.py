"""The ranks at fault in a hang, from PyTorch's flight-recorder dumps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from opscope.analysis.run.where import Where
from opscope.analysis.verdict.endings.stuck_ranks import Position, group_ranks, name_ranks
from opscope.analysis.verdict.finding import Finding
from opscope.reading.tables.store import Store

_ADVICE = "Read those ranks' own logs first, and check their devices. The other ranks only wait."
_ADVICE_WITHOUT_RANK = (
    "Check that the ranks make matching calls in the same order, and then the network between them."
)
_COUNTERPART = {"send": "recv", "recv": "send"}
_MOST_NAMED = 5

_Reasons = dict[int, str]  # by rank at fault


class _Work(NamedTuple):
    """A collective, a send, a receive, or a batch of the last two."""

    group: str
    number: int | None  # a collective's, in its group
    name: str
    transfers: list[tuple[str, int]]  # "send" or "recv", and the peer

    def __str__(self) -> str:
        return f"{self.name}{'' if self.number is None else f' number {self.number}'} of group {self.group}"


class _Job:
    def __init__(self, dumps: dict[int, dict[str, Any]]) -> None:
        self.dumps = dumps
        self.members: defaultdict[str, set[int]] = defaultdict(set)
        for rank, dump in dumps.items():
            for group, ranks in dump["groups"].items():
                self.members[group].update(ranks or [rank])
        self.missing = set().union(*self.members.values()) - set(dumps)
        self.unfinished = {rank: [_Work(**own) for own in dump["unfinished"]] for rank, dump in dumps.items()}
        # Each rank stands at the first work that it has not finished.
        self.standing = {rank: works[0] for rank, works in self.unfinished.items() if works}
        self._transfers = {
            rank: Counter({tuple(own): count for *own, count in dump["transfers"]})
            for rank, dump in dumps.items()
            if dump["transfers"] is not None
        }

    def position(self, rank: int) -> Position:
        dump, work = self.dumps.get(rank, {}), self.standing.get(rank)
        made = sum(dump.get("latest", {}).values()) or None
        return Position(work and str(work), made, str(Where(*dump.get("place") or ())) or None)

    def has_answered(self, rank: int, group: str, kind: str, peer: int) -> bool:
        """Whether the peer is known to have started the counterpart of each of this rank's transfers."""
        ours, theirs = self._transfers.get(rank), self._transfers.get(peer)
        if ours is None or theirs is None:
            return False
        return theirs[group, _COUNTERPART[kind], rank] >= ours[group, kind, peer]


def find_hang(store: Store, warnings: list[str]) -> Finding | None:
    job = _Job({own.rank or 0: own.info for own in store.dimensions.processes if "unfinished" in own.info})
    if job.missing:
        warnings.append(f"There is no dump of {name_ranks(job.missing)}.")
    if not job.standing:
        if job.dumps:
            warnings.append(
                f"The flight recorder of {name_ranks(job.dumps)} has no unfinished collective, so it shows "
                f"no hang.{''.join(_describe_laggards(job))}"
            )
        return None
    reasons = _blame_awaited(job) or _blame_idle(job) or _blame_odd(job)
    ranks = sorted(reasons)
    positions = {rank: job.position(rank) for rank in job.missing | set(job.dumps)}
    figures = {"ranks": ranks, "standing": group_ranks(positions, reasons)}
    if not reasons:
        return Finding(
            "hang", 1, "The job hangs.", _describe_waits(job), _ADVICE_WITHOUT_RANK, Where(), figures
        )
    evidence = " ".join(f"Rank {rank} {reasons[rank]}." for rank in ranks[:_MOST_NAMED])
    where = Where(*job.dumps.get(ranks[0], {}).get("place") or ())._replace(rank=ranks[0])
    cause = f"The job hangs, waiting for {name_ranks(ranks)}."
    return Finding("hang", 1, cause, evidence, _ADVICE, where, figures)


def _blame_awaited(job: _Job) -> _Reasons:
    """The ranks that others wait for, and that wait for nobody themselves."""
    collectives: defaultdict[tuple[str, int], dict[int, _Work]] = defaultdict(dict)
    for rank, works in job.unfinished.items():
        for work in works:
            if work.number is not None:
                collectives[work.group, work.number][rank] = work
    reasons: _Reasons = {}
    absent: set[int] = set()
    for (group, number), waiting in collectives.items():
        what = f"{next(iter(waiting.values())).name} number {number} of group {group}"
        absent |= job.members[group] & job.missing
        others = job.members[group] - set(waiting) - job.missing
        passed = {rank for rank in others if job.dumps[rank]["latest"].get(group, -1) >= number}
        for rank in others - passed - set(job.standing):
            reasons.setdefault(rank, f"never started {what}")
        kinds = Counter(work.name for work in waiting.values())
        for rank, work in waiting.items():
            if job.standing[rank] is work and passed:
                reasons.setdefault(rank, f"never finished {what}, though its peers did")
            elif kinds[work.name] < max(kinds.values()):
                reasons.setdefault(
                    rank, f"called {work.name} as number {number} of group {group}, unlike its peers"
                )
    for rank, work in job.standing.items():
        for kind, peer in work.transfers:
            if peer in job.missing:
                absent.add(peer)
            elif peer not in job.standing and not job.has_answered(rank, work.group, kind, peer):
                reasons.setdefault(peer, f"never started the {_COUNTERPART[kind]} that rank {rank} waits for")
    return reasons or dict.fromkeys(absent or job.missing, "left no readable dump")


def _blame_idle(job: _Job) -> _Reasons:
    """Of the waiting ranks, those whose transfers were all answered; else the ranks that wait in nothing."""
    stuck = [
        rank
        for rank, work in job.standing.items()
        if work.transfers
        and all(
            peer not in job.standing and job.has_answered(rank, work.group, kind, peer)
            for kind, peer in work.transfers
        )
    ]
    if stuck:
        return {rank: f"never finished {job.standing[rank].name}, though its peers did" for rank in stuck}
    # Where the peers are known, they have been judged already.
    groups = {work.group for work in job.standing.values() if work.number is None and not work.transfers}
    idle = set().union(*(job.members[group] for group in groups)) - set(job.standing)
    return dict.fromkeys(idle, "started nothing that the others wait in")


def _blame_odd(job: _Job) -> _Reasons:
    """They wait for each other, and the fewest have left the common path."""
    places = Counter(work[:3] for work in job.standing.values())
    fewest = min(places.values())
    if fewest == max(places.values()):
        return {}
    odd = {rank: work for rank, work in job.standing.items() if places[work[:3]] == fewest}
    return {rank: f"waits in {work.name}, unlike its peers" for rank, work in odd.items()}


def _describe_waits(job: _Job) -> str:
    places: defaultdict[str, list[int]] = defaultdict(list)
    for rank, work in job.standing.items():
        places[str(work)].append(rank)
    waits = [f"{name_ranks(ranks)} in {place}" for place, ranks in places.items()]
    return f"No rank stands out. These wait: {'; '.join(waits[:_MOST_NAMED])}."


def _describe_laggards(job: _Job) -> Iterator[str]:
    """Gloo retires a collective that timed out like any other, so only the numbers tell."""
    for group, members in job.members.items():
        latest = {rank: job.dumps[rank]["latest"].get(group) for rank in members - job.missing}
        numbers = {rank: number for rank, number in latest.items() if number is not None}
        last = max(numbers.values(), default=0)
        if behind := [rank for rank, number in numbers.items() if number < last]:
            yield f" But {name_ranks(behind)} had not started collective number {last} of group {group}."
            return
