"""Every number that decides a verdict. docs/explain.md lists them, and a test keeps the two alike."""

# Enough data
LEAST_STEADY_STEPS = 4
LEAST_DEVICE_EVENTS = 100  # a device is judged from even one marked step, if it has this many

# input-bound
INPUT_SHARE = 0.35
ORDINARY_INPUT_SHARE = 0.45  # where it is only indexing, stacking and the DataLoader's own work
LEAST_SAMPLES = 8  # before sampled stacks alone may blame a function
TRACED_CALL_NS = 150  # what --python adds to a call, which is taken off the time of Python code

# memory-growth
LEAST_GROWTH_STEPS = 6
LEAST_RISES = 3
LASTING_STEPS = 32  # or a quarter of the run
GROWTH_PER_STEP_BYTES = 16 * 1024
GROWTH_IN_ALL_BYTES = 32 * 1024 * 1024  # growth this large counts however slow it is
KEPT_PACE = 0.7  # late growth against early growth; a cache that fills slows down

# dispatch-bound
TINY_OPERATOR_NS = 40_000
TINY_PART_NS = 8_000  # or this long for each operator inside it
FLOOD_OPERATORS = 250  # a step, from the program's own code
LOOP_CALLS = 30  # of one operator in one layer; a loop's backward pass counts towards the flood
FLOOD_OPTIMIZER_OPERATORS = 1000  # a step, from an optimizer, which issues about ten for each parameter
FLOOD_SHARE = 0.5
DEEP_MODEL_FLOOD_SHARE = 0.75  # with no loop to take out, where the operators are those of many layers
FLOOD_CALLS = 512  # steps of inference that make a flood together, if each is a tiny call
TINY_CALL_NS = 250_000
STEPLESS_OPERATORS = 8000  # in a run without steps, before it is judged

# dominant-layer
LAYER_STEP_SHARE = 0.3
LAYER_MODEL_SHARE = 0.5
LAYER_LEAD = 4  # times the next slowest layer
STAGE_LEAD = 8  # the same for a stage, which by design has four times the weights of the one before
LAYER_PEERS = 4  # other layers with weights; with one fewer, SMALL_MODEL_SHARE applies
SMALL_MODEL_SHARE = 0.75
LONE_CONVOLUTION_SHARE = 0.95  # of the model; one other convolution is then enough to compare it with

# straggler
STRAGGLER_SHARE = 0.2
STRAGGLER_LEAD = 5  # times as much waiting caused as suffered

# recompilation
LEAST_RECOMPILES = 3  # of one function; one for dynamic shapes and one for evaluation are normal
RECOMPILE_SHARE = 0.1

# device-idle, exposed-communication
DEVICE_IDLE_SHARE = 0.3
DEVICE_COMMUNICATION_SHARE = 0.2
HOST_COMMUNICATION_SHARE = 0.4

# gc-pause
GC_SHARE = 0.15

# thread-oversubscription
THREADS_PER_CPU = 1.5
QUEUED_SHARE = 0.25

# No finding, but a warning
CHORE_SHARE = 0.5
