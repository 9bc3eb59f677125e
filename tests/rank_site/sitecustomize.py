"""Lets gloo's threads finish before a rank's interpreter does.

One that still needs the interpreter then aborts the process, with or without opscope.
"""

import atexit
import contextlib
import glob
import time


def gloo_is_busy():
    for path in glob.glob("/proc/self/task/*/stat"):
        with contextlib.suppress(OSError), open(path) as file:
            name, _, figures = file.read().rpartition(") ")
            if "gloo_runloop" in name and not figures.startswith("S"):
                return True
    return False


@atexit.register
def wait_for_gloo():
    # One that waits for the interpreter's lock looks idle too, but only until this thread sleeps.
    idle_looks = 0
    while idle_looks < 10:
        time.sleep(0.02)
        idle_looks = 0 if gloo_is_busy() else idle_looks + 1
