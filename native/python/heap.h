// Charges the Python heap and NumPy's arrays to the function that allocates them.
#pragma once

#include "python/binding.h"

namespace opscope::python {

// Takes back the charge for an object that the interpreter made only because we are tracing.
void refund_object(PyObject* object);

}  // namespace opscope::python
