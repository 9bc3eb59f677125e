// One process's folder in a capture. Only a round of the `Writer` may use it.
#pragma once

#include <string>

#include "core/definitions.h"
#include "core/history.h"
#include "core/quota.h"
#include "core/segments.h"
#include "core/thinning.h"

namespace opscope {

struct SinkOptions {
  std::string folder;
  uint64_t keep;                     // for the whole capture; with 0 no event is ever deleted
  uint64_t free_found = kUnlimited;  // on the disk, when the capture was made
  bool may_map = true;
  bool announces_failure = true;     // a child leaves that to its parent, so that it is said once
  int64_t not_before = 0;            // a forked child leaves what its parent began to the parent
  size_t inherited_definitions = 0;  // which the reader takes from the parent's folder
  bool may_thin = false;
};

class Sink {
 public:
  explicit Sink(SinkOptions options);

  const std::string& folder() const { return options_.folder; }
  bool may_map() const { return options_.may_map; }
  bool is_crash_safe() const { return crash_safe_; }
  int error() const { return error_; }
  const Totals& recent_totals() const { return recent_; }
  void reset_recent_totals() { recent_ = {}; }

  uint64_t ring_slots() const;
  bool make_room_to_map(uint64_t size);
  void put_file(const std::string& name, const std::string& bytes);
  void poll();  // several times a second

  void set_features(uint16_t features, int64_t now);
  void set_crash_safe(bool crash_safe);
  void note_overflow();
  // User spans that began before now are being written as far as they have come.
  void note_cut(int64_t now) { cut_at_ = now; }

  size_t definition_count() const { return definitions_written_; }
  uint64_t definition_bytes() const { return definition_bytes_; }
  void write_definitions(const std::string& bytes, size_t count);  // `count` includes the earlier ones
  void offer(const Event& event);
  void offer_late(const LateEvent& late);
  // Ends a chunk. `commit` writes all that have ended, in one go.
  void flush(uint64_t ring, uint64_t position, bool keep_every_step);
  void commit();
  void discard_events();
  void close();

 private:
  void take(const Event& event);
  void take_clipped(Event event);
  void watch_disk(int64_t now);
  void write_peak();
  void write_chunks();
  void keep_within_quota();
  void write_state();
  bool check(int error);

  SinkOptions options_;
  uint16_t features_ = 0;  // 0 while paused
  uint16_t ever_wanted_ = 0, wanted_before_pause_ = 0;
  History<uint16_t> features_then_;
  int64_t resumed_at_ = 0, paused_at_ = 0, cut_at_ = 0;
  bool crash_safe_ = false, overflowed_ = false, closed_ = false, has_moved_ = false;
  int error_ = 0;
  size_t definitions_written_ = 0;
  uint64_t definition_bytes_ = 0;
  Quota quota_;
  int64_t next_disk_check_ = 0, next_peak_ = 0, next_phase_sums_ = 0, next_moved_ = 0;
  uint64_t peak_version_ = 0, peak_size_ = 0;
  Segments light_, detail_;
  Thinning thinning_;
  Totals recent_;
};

}  // namespace opscope
