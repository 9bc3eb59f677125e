"""Lets gloo's threads finish before a rank's interpreter does.

One that still needs the interpreter then aborts the process, with or without opscope.
"""

import atexit
import time

atexit.register(time.sleep, 0.5)
