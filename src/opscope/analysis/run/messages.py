"""Which send on one rank is which receive on another's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from opscope.analysis.run.intervals import Times
from opscope.analysis.run.phases import read_detail
from opscope.formats.kinds import SpanKind
from opscope.reading.tables.store import Store

# NCCL's names have the rank itself and then its peer, both within the group: `nccl:recv 1<-0`.
PAIR = re.compile(r":(send|recv) (\d+)(?:->|<-)(\d+)")
_MESSAGE = re.compile(r":(send|recv)( |$)")


def match_messages(store: Store, spans: Mapping[str, Times]) -> Iterator[tuple[Times, Times]]:
    """Equally many rows of sends and of receives, for each pair of ranks, group and tag.

    `spans` has the columns `rank`, `name`, `detail`, `start` and `end`.
    """
    start, end = spans["start"], spans["end"]
    for sides in _conversations(store, spans):
        sends, receives = (own[np.argsort(start[own], kind="stable")] for own in map(np.concatenate, sides))
        # If one recording lacks some, the lists are lined up so that none is received before it is sent.
        turn, sent = np.arange(len(receives)), np.searchsorted(start[sends], end[receives])
        lag = 0 if len(sends) == len(receives) else int((sent - 1 - turn)[sent > 0].min(initial=len(sends)))
        turn = turn[(turn + lag >= 0) & (turn + lag < len(sends))]
        yield sends[turn + lag], receives[turn]


def _conversations(store: Store, spans: Mapping[str, Times]) -> list[tuple[list[Times], list[Times]]]:
    is_send = {
        number: verb[1] == "send"
        for number, name in store.dimensions.names.items()
        if name.kind == SpanKind.COLLECTIVE and (verb := _MESSAGE.search(name.name))
    }
    rows = np.flatnonzero(np.isin(spans["name"], list(is_send)) & (spans["rank"] >= 0))
    if not len(rows):
        return []
    keys = np.array([spans[column][rows] for column in ("rank", "name", "detail")])
    order, ranks = np.lexsort(keys), set(np.unique(keys[0]).tolist())
    found: defaultdict[str, tuple[list[Times], list[Times]]] = defaultdict(lambda: ([], []))
    for own in np.split(order, np.flatnonzero(np.diff(keys[:, order]).any(0)) + 1):
        rank, name, detail = keys[:, own[0]].tolist()
        facts = read_detail(store, detail)
        # Where the peer was not recorded, it is known only if there is no choice.
        peer = facts.get("peer", min(ranks - {rank}) if len(ranks) == 2 else None)
        if stated := PAIR.search(store.dimensions.names[name].name):
            rank, peer = int(stated[2]), int(stated[3])
        ends = (rank, peer) if is_send[name] else (peer, rank)
        found[repr((*ends, facts.get("group"), facts.get("tag")))][not is_send[name]].append(rows[own])
    return [sides for sides in found.values() if all(sides)]
