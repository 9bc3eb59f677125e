// What the PyTorch probe calls in the recorder. The two are built apart, perhaps by different compilers,
// so only plain C types cross.
#pragma once

#include <stddef.h>
#include <stdint.h>

// A range that may outlast its caller, or end on another thread.
struct OpscopeRange {
  int64_t start, covered;
  uint32_t name, detail, track, layer;
  uint16_t depth, feature;
  uint8_t nests, ticket;
};

// An input of a model.
struct OpscopeArray {
  enum { kMostAxes = 6 };
  const char* type;  // such as "float32"; it lives as long as the process
  int axes;
  bool wants_gradient;
  int64_t sizes[kMostAxes];
};

struct OpscopeProbeApi {
  // `key` tells operators apart until they end. `detail` is from `define_detail`, or 0. `next_node` is the
  // number that this thread's next autograd node will get, or negative if the caller does not have it at
  // hand.
  void (*begin_operator)(const void* key, const char* name, uint32_t detail, int64_t next_node);
  // `node` is the autograd node's sequence number, or negative if it has none.
  void (*begin_backward_node)(const void* key, const char* name, uint32_t detail, uint64_t thread,
                              int64_t node);
  void (*end_operator)(const void* key);

  void (*begin_range)(OpscopeRange* range, const char* name, uint32_t detail, int is_async);
  void (*end_range)(const OpscopeRange* range);

  uint32_t (*define_detail)(const char* json, size_t size);
  void (*allocated)(const void* address, size_t bytes);
  // `device` is a name from the recorder, such as that of "cuda:0".
  void (*allocated_on)(const void* address, size_t bytes, uint32_t device);
  void (*freed)(const void* address);
  void (*set_autograd_source)(uint64_t (*thread_number)(), uint64_t (*next_node)());
};
