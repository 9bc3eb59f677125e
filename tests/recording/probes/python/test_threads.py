"""Programs that start a great many threads."""

from recorded import record

import opscope
from opscope.formats.kinds import Phase

PRELUDE = """
import queue, threading, time, opscope
from opscope import _native

def run(target, name=None):
    thread = threading.Thread(target=target, name=name)
    thread.start()
    thread.join()
"""


def test_a_thread_that_records_nothing_takes_no_room_and_any_other_has_its_name(tmp_path):
    program = """
items = queue.SimpleQueue()
_native.set_detail(False)
# After a flood of waits, none is recorded for the rest of the recorder's epoch. So start with a new one.
time.sleep(-_native.now() % 2**32 / 1e9)
for _ in range(30_000):
    items.put(1), items.get()
for _ in range(300):
    run(int, "brief")
run(lambda: time.sleep(0.2), "sleeper")
run(opscope.span("mine")(int), "worker")
"""
    store = opscope.load(record(tmp_path, PRELUDE + program).capture).store
    labels = [track.label for track in store.dimensions.tracks]
    assert "sleeper" in labels and "worker" in labels
    brief = {number for number, track in store.dimensions.tracks.items() if track.label == "brief"}
    # Any thread may be sampled, or be the one that collects garbage.
    seen = f"SELECT track FROM samples UNION SELECT track FROM phases WHERE phase = {Phase.GC:d}"
    assert brief <= {track for (track,) in store.rows(seen)}
