"""The numbers that decide a verdict. Most are judgements, and each has its reason beside it."""

LEAST_GAIN = 0.2  # a smaller gain is seldom worth a change, and is near the error of a prediction
LEAST_MENTIONED = 0.05  # a gain for an observation
LEAST_OF_SEVERAL = 0.08  # smaller gains are within the error of sampling
LEAST_JOINT_GAIN = 0.3  # several fixes are more work than one
MOST_LIMITS = 3  # behind a problem; a longer row of fixes is a rewrite
MOSTLY_DISPATCH = 0.8  # beyond this, a larger batch is nearly free
LEAST_EVALUATION = 0.33  # some evaluation is part of the job
LEAST_OF_SLOWEST = 0.33  # of the slowest requests' time, spent in one line
STRAGGLER_LEAD = 5  # times as much waiting caused as suffered
THREADS_PER_CPU = 1.5  # a few more threads than CPUs are mostly asleep
STEPLESS_OPERATORS = 8000  # in a run without steps, before its dispatch is judged
HANDOVER_NS = 1_000_000  # a loader's worker takes half of this or more to pass any tensor on
LEAST_ROW = 0.04  # of the budget, for a place to have a row; less is a few samples
LEAST_ARITHMETIC = 0.4  # with less, what bounds the arithmetic is not what to look at next
LEAST_OF_STAGE = 0.2  # of generation's time, for prefill or decoding to get a line on its limit
LEAST_SAMPLED_NS = 80_000_000  # of an idle server: 16 samples. With fewer, two standard errors exceed half.
BY_CHANCE = 0.001  # samples less likely than this outvote the detailed steps; a budget asks several times
LEAST_REQUESTS = 10  # fewer have no slowest twentieth to set against the typical ones
FRAMEWORK_NS = 2_000_000  # a web framework's own work on a small request takes half of this, or less
NEARLY_FULL = 0.8  # of its memory limit, for a killed process to have run out; readings lag

# What counts as dispatch, and what a fix leaves of it
TINY_NS = 15_000  # an operator with less self time does no arithmetic beyond moving its data
CACHE_BYTES_PER_NS = 100  # assumed, not measured: 32 bytes a tick at 3 GHz. Newer cores' caches are quicker.
GLUE_NS = 200_000  # a shorter stretch between two operators is the Python that calls the second
LOOP_CALLS = 30  # of one tiny operator in one layer in one step's pass; no layer is written with so many
LOOP_ROUNDS = 8  # calls of one layer in one call of its model; a shared activation or dropout has fewer
TINY_CALL_NS = 250_000  # a model's call this short is mostly overhead
MANY_CALLS = 512  # so many of those could have been batches
FEWEST_OPERATORS = 150  # no step is quicker than the dispatch of this many, compiled or not
COMPILED_DISPATCH = 0.5  # what is left of dispatch outside loops, if some of a model can be compiled
COMPILED_PRODUCT = 1.4  # eager calls that a product and the fused kernel after it cost, in a whole graph
COMPILED_OTHER = 0.1  # likewise any other operator. Both are fitted to five small models, within 4 points.
GRAPH_COST = 0.3  # of an operator's dispatch, for adding it to the autograd graph
LONG_PAUSE_NS = 1_000_000  # of a device; a hundred launches take about this long

# What is taken out of the budget
SPAN_COST_NS = 800  # what recording adds to an operator
SHAPES_COST_NS = 650  # and what its shapes add to that; measured as 400 to 780 in four programs
CALL_COST_NS = 150  # what --python adds to a call
LEAST_IN_LINE = 0.02  # every machine makes a program wait this long for a CPU
MOST_IN_LINE = 0.9  # work that ran at all had a CPU for some of its time

# What does not recur
UNUSUAL = 3  # times the median step's time in a phase
LEAST_EXCESS = 0.1  # of a step, beyond that; most phases are absent from the median step
LEAST_STEPS_FOR_ONCE = 4  # fewer have no usual step
LEAST_RECOMPILES = 3  # one for dynamic shapes and one for evaluation are normal
RARE_COLLECTIONS = 2  # what start-up left behind takes up to two full collections

# Trends
LEAST_TREND_STEPS = 12  # three for each quarter of the run, so that it has a median
SLOW_STEP = 2  # times the median step
DRIFT = 1.1  # from each quarter of the run to the next
LEAST_SLOWDOWN = 0.3  # a machine's own speed drifts by up to this much
GROWN = 2  # times as long in the last quarter of the steps as in the first
LEAST_OF_A_RISE = 0.1  # in each quarter; linear growth has a third there, and quadratic at least a sixth

# Waste in the model
SPARSE = 20  # rows of a table for each that a step uses, or slices of a tensor
KEPT_WHEN_FUSED = 0.25  # of the calls beside a run's slowest, for reading their own inputs
BEYOND_CACHES_BYTES = 16 * 1024 * 1024  # a call on a CPU that moves fewer may never reach the memory

# dominant-layer
LAYER_STEP_SHARE = 0.3  # with less, making it as quick as the next saves under a fifth
LAYER_LEAD = 4  # times the next slowest layer, and times the others' work for each value in and out
LEAST_OTHER_LAYERS = 3  # with matrix work; beside fewer, a layer is the model

# slow-kernel and precision
SLOW_KERNEL = 0.1  # of the hardware's limit; tuned kernels reach half of it, and ordinary ones a fifth
REACHED_ON_A_CPU = 0.75  # of its float32 limit by a model's products, since that limit is measured with one
LEAST_OF_A_KERNEL = 0.33  # its gain is less sure than that of a fix in the program
SHORTEST_KERNEL_NS = 100_000  # quicker calls are mostly overhead

# memory-growth
LEAST_GROWTH_STEPS = 6  # an optimizer's state and the first batches take the first few
LEAST_RISES = 3  # new highs of live memory; one or two are a buffer or a longer input
LASTING_STEPS = 32  # or a quarter of the run
GROWTH_PER_STEP_BYTES = 16 * 1024  # a list of losses grows more slowly
GROWTH_IN_ALL_BYTES = 32 * 1024 * 1024  # growth this large counts however slow it is
LARGEST_STORE_BYTES = 2 * 1024**3  # or half of the memory; a bounded store that will reach it is no excuse
RESULTS_SECONDS = 86_400  # a batch job with room for this long may keep its results
COPIED_BYTES = 64 * 1024 * 1024  # of its parent's pages in one worker; an interpreter alone copies fewer
SLOWEST_NEW_BYTE_NS = 5  # 20 us a page; a virtual machine whose host must supply it too takes 7
KEPT_PACE = 0.7  # late growth against early growth; a cache that fills slows down
