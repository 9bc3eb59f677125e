// An allocator for NumPy that keeps large arrays in temporary files once the heap has had its share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace opscope::importer {

// These two mirror NumPy's `PyDataMemAllocator` and `PyDataMem_Handler`, so the build needs no NumPy.
struct Allocator {
  void* context;
  void* (*malloc)(void* context, size_t bytes);
  void* (*calloc)(void* context, size_t count, size_t item_bytes);
  void* (*realloc)(void* context, void* block, size_t bytes);
  void (*free)(void* context, void* block, size_t bytes);
};

struct Handler {
  char name[127];
  uint8_t version;
  Allocator allocator;
};

struct SpillOptions {
  std::string folder;
  size_t large_bytes;  // a smaller block always goes to the heap
  size_t heap_bytes;   // for all blocks together
};

// There is one handler, since all imports of a process share its memory. The latest options hold.
Handler* spilling_handler(const SpillOptions& options);

}  // namespace opscope::importer
