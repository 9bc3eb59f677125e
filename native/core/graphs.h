// Layers inside a compiled or exported graph, which calls no modules. The graph is a generated Python
// function, so the instruction that it is at tells which layers an operator works for.
#pragma once

#include <vector>

#include "core/thread_log.h"

namespace opscope {

// One call of an operator or a kernel in a graph.
struct Site {
  struct Share {
    Id layer;
    int64_t weight;  // of the site's time
    bool begins_call;
  };
  Id layer;  // the innermost one that holds all the shares
  Id detail;
  std::vector<Share> shares;
  int64_t total_weight;
};

struct GraphRun {
  const Site* (*locate)(const GraphRun&);  // of the calling thread, with or without the interpreter's lock
  const void* plan;
  uint16_t depth;  // of the operators that the graph calls itself
  const Site* site = nullptr;
  bool site_repeats = false;
  Nesting::Open interval{};
};

namespace graphs {

// Makes the site's layer the thread's, before an operator begins. Null if the graph is at no site.
const Site* enter_site(ThreadLog& thread);
void leave_site(ThreadLog& thread, int64_t start, int64_t now);

}  // namespace graphs
}  // namespace opscope
