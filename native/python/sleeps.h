// What a thread of this process sleeps on, from the system call that the kernel shows it in.
#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "core/event.h"
#include "python/memory.h"

namespace opscope::python {

class Sleeps {
 public:
  Sleeps();
  struct Standing {
    bool is_ready = false;       // to run, if it does not
    std::optional<Sleep> sleep;  // nothing if it is ready, or in a page fault
  };
  Standing of(int thread_id, CheckedMemory& memory);

 private:
  bool serves(int file);
  void find_listeners();

  uintptr_t runtime_ = 0, runtime_size_ = 0;  // the interpreter's global state, in which its lock lies
  std::vector<std::string> listeners_;        // the ports and paths that this process listens on
  std::unordered_set<std::string> searched_for_;
  int64_t next_search_ = 0;
};

}  // namespace opscope::python
