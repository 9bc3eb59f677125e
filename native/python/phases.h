// The phases of a step, and the count of steps that `--steps` windows follow.
#pragma once

#include "python/binding.h"

namespace opscope::python {

void begin_phase(ThreadLog& thread, Phase phase, Id name, bool drives_steps);
// False, with an exception set, if the callback for a window's edge was interrupted.
bool end_phase(ThreadLog& thread, Id detail = 0);

// These two need no interpreter's lock. The count is of any kind of step, in all recordings.
int64_t steps_ended();
bool has_taken_steps();
// That count, or 0 if the program has made no optimizer.
int64_t training_steps();

}  // namespace opscope::python
