// A quick hash for caches and checksums. It is part of the capture format: never change it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace opscope {

inline uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
  return hash ^ (hash >> 32);
}

inline uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0) {
  uint64_t hash = mix(seed, bytes.size());
  size_t at = 0;
  uint64_t word;
  for (; at + 8 <= bytes.size(); at += 8) {
    std::memcpy(&word, bytes.data() + at, 8);
    hash = mix(hash, word);
  }
  for (word = 0; at < bytes.size(); ++at) word = word << 8 | static_cast<uint8_t>(bytes[at]);
  return mix(hash, word);
}

}  // namespace opscope
