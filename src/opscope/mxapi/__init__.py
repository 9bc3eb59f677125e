"""The machinery of `opscope.profiler`. It runs inside the profiled program, so it imports little."""
