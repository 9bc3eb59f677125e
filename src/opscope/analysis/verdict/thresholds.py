"""The numbers that decide a verdict. docs/explain.md lists them, and a test keeps the two alike."""

LEAST_GAIN = 0.2
LEAST_MENTIONED = 0.05  # a gain for an observation
LEAST_OF_SEVERAL = 0.08  # smaller gains are within the error of sampling
LEAST_JOINT_GAIN = 0.3  # several fixes are more work than one
MOSTLY_DISPATCH = 0.8  # beyond this, a larger batch is nearly free
LEAST_EVALUATION = 0.33  # some evaluation is part of the job
LEAST_OF_SLOWEST = 0.33  # of the slowest requests' time, spent in one line
STRAGGLER_LEAD = 5  # times as much waiting caused as suffered
THREADS_PER_CPU = 1.5
STEPLESS_OPERATORS = 8000  # in a run without steps, before its dispatch is judged
HANDOVER_NS = 1_000_000  # what a loader's worker takes to pass one tensor on, through shared memory

# dominant-layer
LAYER_STEP_SHARE = 0.3
LAYER_LEAD = 4  # times the next slowest layer, and times the others' work for each value in and out
LEAST_OTHER_LAYERS = 3  # with matrix work; beside fewer, a layer is the model

# slow-kernel and precision
SLOW_KERNEL = 0.1  # of the hardware's limit; tuned kernels reach half of it, and ordinary ones a fifth
LEAST_OF_A_KERNEL = 0.33  # its gain is less sure than that of a fix in the program
SHORTEST_KERNEL_NS = 100_000  # quicker calls are mostly overhead

# memory-growth
LEAST_GROWTH_STEPS = 6
LEAST_RISES = 3
LASTING_STEPS = 32  # or a quarter of the run
GROWTH_PER_STEP_BYTES = 16 * 1024
GROWTH_IN_ALL_BYTES = 32 * 1024 * 1024  # growth this large counts however slow it is
LARGEST_STORE_BYTES = 2 * 1024**3  # or half of the memory; a bounded store that will reach it is no excuse
RESULTS_SECONDS = 86_400  # a batch job with room for this long may keep its results
COPIED_BYTES = 64 * 1024 * 1024  # of its parent's pages in one worker; an interpreter alone copies fewer
KEPT_PACE = 0.7  # late growth against early growth; a cache that fills slows down
