"""`opscope bench`: a config becomes cases, and each is timed and profiled in a process of its own."""
