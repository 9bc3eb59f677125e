#include "core/sink.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "core/clock.h"
#include "core/files.h"
#include "core/peak.h"
#include "core/ring.h"

namespace opscope {
namespace {

constexpr int64_t kNetworkDiskPeriod = 2'000'000'000;  // asking for its free space is a trip to a server
constexpr int64_t kPhaseSumsPeriod = 1'000'000'000, kMovedPeriod = 900'000'000;
constexpr size_t kStateSize = 256;  // fixed, so that a full disk still has room to say that it is full

// As `last_move` in analysis/verdict/endings/hang.py has it.
bool is_a_move(const Event& event) {
  const Phase phase = Phase(event.field[kSubjectKind]);
  return event.table == kPhases && phase != Phase::kGc && phase != Phase::kOpscope;
}

}  // namespace

Sink::Sink(SinkOptions options)
    : options_(std::move(options)),
      quota_(options_.folder, options_.keep, options_.free_found),
      light_(options_.folder, ".events"),
      detail_(options_.folder, ".detail") {
  definitions_written_ = options_.inherited_definitions;
  options_.may_map = options_.may_map && can_map_files_in(options_.folder);
  write_state();
  quota_.count(6 * Quota::kBlock);  // the folder and its small files
  watch_disk(clock::now());
}

uint64_t Sink::ring_slots() const {
  uint64_t slots = Ring::kMostSlots;
  while (slots > Ring::kFewestSlots && slots * sizeof(Event) > quota_.limit() / 128) slots /= 2;
  return slots;
}

bool Sink::make_room_to_map(uint64_t size) {
  if (!may_map() || error_) return false;
  if (!quota_.count_mapped_file(size)) return set_crash_safe(false), false;
  keep_within_quota();
  return !error_;
}

void Sink::put_file(const std::string& name, const std::string& bytes) {
  if (error_) return;
  quota_.count(bytes.size() + Quota::kBlock);
  if (check(replace_file(folder() + "/" + name, bytes))) keep_within_quota();
}

void Sink::poll() {
  const int64_t now = clock::now();
  watch_disk(now);
  if (now >= next_peak_) write_peak();
  if (!error_ && now >= next_moved_ && std::exchange(has_moved_, false)) {
    overwrite_file_start(folder().substr(0, folder().rfind('/')) + "/moved.opscope", "\n");
    next_moved_ = now + kMovedPeriod;
  }
}

void Sink::write_peak() {
  const int64_t began = clock::now();
  if (error_ || !quota_.evicts() || !(ever_wanted_ & kMemory)) return;
  const uint64_t version = peak::version();
  if (std::exchange(peak_version_, version) == version) return;
  ChunkEncoder encoder;
  for (const peak::Peak& peak : peak::peaks())
    encoder.add({kMarks, 0, kMemory, 0, peak.time, {peak.device, peak.bytes}});
  for (const Event& tensor : peak::freed_tensors()) encoder.add(tensor);
  const std::string_view chunk = encoder.finish(0, 0);
  if (chunk.size() > quota_.limit() / 4) return;
  if (chunk.size() > peak_size_) quota_.count(chunk.size() - peak_size_), peak_size_ = chunk.size();
  check(replace_file(folder() + "/peak", chunk));
  next_peak_ = began + 1000 * (clock::now() - began);  // growing memory has a new peak in every step
}

// This goes on after a failure too, since the program may need the space that is already taken.
void Sink::watch_disk(int64_t now) {
  if (now < next_disk_check_) return;
  next_disk_check_ = may_map() ? now : now + kNetworkDiskPeriod;
  quota_.read_free_space();
  keep_within_quota();
}

void Sink::set_features(uint16_t features, int64_t now) {
  if (features_ && !features) paused_at_ = now, wanted_before_pause_ = features_;
  if (!features_ && features) resumed_at_ = now, light_.resume();
  features_ = features;
  features_then_.set(now, features);
  ever_wanted_ |= features;
  write_state();
}

void Sink::set_crash_safe(bool crash_safe) {
  if (crash_safe == crash_safe_) return;
  crash_safe_ = crash_safe;
  write_state();
}

void Sink::note_overflow() {
  if (overflowed_) return;
  overflowed_ = true;
  write_state();
}

void Sink::write_definitions(const std::string& bytes, size_t count) {
  definitions_written_ = count;
  definition_bytes_ += bytes.size();
  if (error_ || bytes.empty()) return;
  quota_.count(bytes.size());
  check(append_to_file(folder() + "/definitions", bytes));
}

void Sink::offer(const Event& event) {
  // A request may have waited in the listening socket since before the worker that handles it was forked.
  constexpr int kTimeUnread = 2;
  const int64_t began = event.start + (event.table == kRequests ? event.field[kTimeUnread] : 0);
  if (error_ || began < options_.not_before) return;
  if (event.feature & features_ && event.start >= cut_at_) return take(event);
  if (event.table > kCalls) {
    // An allocation is written when it ends, which may be long after its window has closed.
    const bool from_window = event.table == kAllocations && event.start < paused_at_;
    if (event.feature & (from_window ? ever_wanted_ : features_)) take(event);
    return;
  }
  take_clipped(event);
}

void Sink::offer_late(const LateEvent& late) {
  // A stretch in which a device was watched may reach over a whole window.
  const bool spans_a_window = late.event.table == kDeviceWatch && (features_ || late.moment < paused_at_);
  const uint16_t wanted = spans_a_window ? ever_wanted_ : features_then_.at(late.moment);
  if (!error_ && late.event.feature & wanted) take(late.event);
}

// An interval that outlasted its window keeps the part inside, and none is written twice.
void Sink::take_clipped(Event event) {
  if (!(event.feature & (features_ ? features_ : wanted_before_pause_))) return;
  int64_t start = event.start, end = start + event.field[kDuration];
  const bool was_cut = event.feature == kUserSpans && start < cut_at_;
  if (was_cut) start = std::max(cut_at_, resumed_at_);
  if (!features_) {
    if (start >= paused_at_ || end < resumed_at_) return;
    end = std::min(end, paused_at_);
  }
  if (end < start) return;
  event.start = start;
  event.field[kDuration] = end - start;
  event.field[kNested] = std::min(event.field[kNested], end - start);
  take(event);
}

void Sink::take(const Event& event) {
  recent_.add(event);
  has_moved_ |= is_a_move(event);
  if (is_detail(event) && quota_.evicts()) return detail_.add(event);
  if (!options_.may_thin || !Thinning::applies_to(event)) return light_.add(event);
  thinning_.add(event);
  light_.count_in_totals(event);
}

void Sink::flush(uint64_t ring, uint64_t position, bool keep_every_step) {
  const bool had_thinned = thinning_.has_thinned();
  std::string steps =
      options_.may_thin ? thinning_.finish_stretch(clock::now(), keep_every_step, ring, position) : "";
  if (thinning_.has_thinned() != had_thinned) write_state();
  // The sums are needed only once thinning or `--keep` may have dropped events of phases.
  if ((thinning_.has_thinned() || light_.number()) && clock::now() >= next_phase_sums_) {
    light_.add_phase_sums();
    next_phase_sums_ = clock::now() + kPhaseSumsPeriod;
  }
  if (error_) return;
  detail_.finish_chunk(quota_, ring, position);
  light_.finish_chunk(quota_, ring, position, std::move(steps));
  if (detail_.must_commit() || light_.must_commit()) commit();
}

// Detail goes first: a reader takes a ring's position in the other file to hold for both.
void Sink::write_chunks() {
  if (!error_ && check(detail_.commit(quota_))) check(light_.commit(quota_));
}

void Sink::commit() {
  write_chunks();
  if (!error_) keep_within_quota();
}

void Sink::keep_within_quota() {
  if (!quota_.needs_trim()) return;
  write_chunks();
  quota_.trim();
  if (quota_.is_over_limit() && !error_) {
    if (check(detail_.start_next_if_large(quota_))) check(light_.start_next_if_large(quota_));
    quota_.trim();
  }
  if (quota_.is_over_disk_share() && !error_) check(ENOSPC);
}

void Sink::discard_events() {
  light_.discard();
  detail_.discard();
  recent_ = {};
  features_then_ = {};
  paused_at_ = 0;
}

void Sink::close() {
  write_peak();
  flush(0, 0, true);
  commit();
  next_phase_sums_ = 0;  // that commit may have been the first to drop events
  flush(0, 0, true);
  commit();
  closed_ = true;
  write_state();
}

void Sink::write_state() {
  const char* state = error_ ? "failed" : closed_ ? "closed" : features_ ? "recording" : "paused";
  // The ends of the last segments let a reader notice a file that was cut between two chunks.
  const auto if_closed = [&](uint64_t number) {
    return static_cast<unsigned long long>(closed_ ? number : 0);
  };
  char text[kStateSize];
  const int length = std::snprintf(
      text, sizeof text,
      R"({"state": "%s", "features": %d, "errno": %d, "crash_safe": %d, "overflowed": %d, "thinned": %d, )"
      R"("end": [%llu, %llu], "detail_end": [%llu, %llu]})",
      state, features_, error_, crash_safe_, overflowed_, thinning_.has_thinned(), if_closed(light_.number()),
      if_closed(light_.size()), if_closed(detail_.number()), if_closed(detail_.size()));
  std::memset(text + length, ' ', kStateSize - length);
  text[kStateSize - 1] = '\n';
  const int error = overwrite_file_start(folder() + "/state.json", {text, kStateSize});
  if (!error_) check(error);
}

bool Sink::check(int error) {
  if (!error) return true;
  error_ = error;
  write_state();
  if (!options_.announces_failure) return false;
  const char* cause = error == ENOSPC ? "too little space is left on its disk" : std::strerror(error);
  const std::string message = "opscope: recording stopped: cannot write to " + folder() + ": " + cause +
                              ". The program goes on. Free some space, or choose another folder.\n";
  [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, message.data(), message.size());
  return false;
}

}  // namespace opscope
