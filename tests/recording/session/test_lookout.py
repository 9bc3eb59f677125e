"""When `opscope run` reads the capture to look for a hang. It forks, so each case has a process."""

import textwrap

from support import python

START = """
import pathlib, sys, time
from opscope.formats.capture import MOVED_FILE, STALLED_FILE
from opscope.recording.session.lookout import Lookout
folder = pathlib.Path(sys.argv[1])
def look(announced):
    try:
        (folder / "began").touch()
        time.sleep(600)
    finally:
        (folder / "ended").touch()
lookout = Lookout(str(folder), look)
def poll_until(name, seconds=30):
    end = time.monotonic() + seconds
    while not (folder / name).exists() and time.monotonic() < end:
        lookout.poll()
        time.sleep(0.02)
    print((folder / name).exists())
"""


def run(folder, source):
    return python("-c", START + textwrap.dedent(source), folder).stdout.split()


def test_a_stall_is_not_looked_into_while_the_job_moves(tmp_path):
    source = """
        (folder / MOVED_FILE).touch()
        (folder / STALLED_FILE).touch()
        poll_until("began", 1)
    """
    assert run(tmp_path, source) == ["False"]


def test_a_look_goes_on_until_the_job_moves(tmp_path):
    source = """
        (folder / STALLED_FILE).touch()
        poll_until("began")
        poll_until("ended", 1)
        (folder / MOVED_FILE).touch()
        poll_until("ended")
    """
    assert run(tmp_path, source) == ["True", "False", "True"]
