// Turns a framework's operator callbacks into events.
#pragma once

#include "core/thread_log.h"
#include "probe_api.h"

namespace opscope {

// `current_frame` gives the calling thread's Python stack, for the source line of an allocation.
const OpscopeProbeApi* probe_api(Id (*current_frame)(ThreadLog&));

}  // namespace opscope
