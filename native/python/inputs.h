// What a model was called with: the shapes of its first arrays, and the mode that it was in.
#pragma once

#include "probe_api.h"
#include "python/binding.h"

namespace opscope::python {

class CallInputs {
 public:
  // Takes arrays of the registered types, and those directly in a dict, list or tuple. It runs none of the
  // program's code, and leaves no exception.
  void add(PyObject* value, bool may_open = true);
  // A detail's number. `training` and `builds_graph` are 0, 1, or -1 where the framework has no such thing.
  Id define(int training, int builds_graph) const;
  // Hands the arrays to the callbacks of `show_large_inputs` and `show_inputs_after`, if due. They must still
  // be alive, and no exception may be set. False if the callback raised one.
  bool show() const;

 private:
  static constexpr int kMostArrays = 4;
  struct Array : OpscopeArray {
    PyObject* object;  // borrowed
  };
  Id define_detail(int count, int training, int builds_graph) const;

  Array arrays_[kMostArrays];
  int count_ = 0;
};

// A module's `training` attribute, or -1.
int training_mode(PyObject* module);

}  // namespace opscope::python
