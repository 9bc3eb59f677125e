#include "core/sink.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "core/clock.h"
#include "core/files.h"

namespace opscope {
namespace {

constexpr uint64_t kSegmentsKept = 16;
constexpr size_t kStateSize = 256;  // fixed, so that a full disk still has room to say that it is full

}  // namespace

Sink::Sink(SinkOptions options) : options_(std::move(options)) {
  options_.may_map = options_.may_map && can_map_files_in(options_.folder);
  write_state();
}

void Sink::set_features(uint16_t features) {
  if (features_ && !features) paused_at_ = clock::now(), wanted_before_pause_ = features_;
  if (!features_ && features) resumed_at_ = clock::now();
  features_ = features;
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

void Sink::write_definitions(const Definitions& definitions) {
  if (error_ || definitions_written_ == definitions.size()) return;
  const std::string bytes = definitions.encoded_after(definitions_written_);
  definitions_written_ = definitions.size();
  size_ += bytes.size();
  check(append_to_file(folder() + "/definitions", bytes));
}

void Sink::offer(const Event& event) {
  if (error_ || event.start < options_.not_before) return;
  if (event.feature & features_ && event.start >= cut_at_) return take(event);
  if (event.table > kCalls) {
    // An allocation is written when it ends, which may be long after its window has closed.
    const bool from_window = event.table == kAllocations && event.start < paused_at_;
    if (event.feature & (from_window ? ever_wanted_ : features_)) take(event);
    return;
  }
  take_clipped(event);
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
  encoder_.add(event);
  whole_.add(event);
  recent_.add(event);
}

void Sink::flush(uint64_t ring, uint64_t position) {
  if (encoder_.empty()) return;
  append(encoder_.finish(ring, position));
  const uint64_t totals_size = whole_.rows().size() * sizeof(Event);
  if (segments_.back().size >= std::max(options_.keep / kSegmentsKept, totals_size)) begin_segment();
  // The newest segment may hold totals only, so the one before it stays too.
  while (size_ > options_.keep - options_.keep / kSegmentsKept && segments_.size() > 2 && !error_) {
    unlink(path_of(segments_.front()).c_str());
    size_ -= segments_.front().size;
    segments_.pop_front();
  }
}

// A segment opens with the totals of all before it, so the oldest one that is left accounts for the rest.
void Sink::begin_segment() {
  segments_.push_back({segments_.back().number + 1, 0});
  for (const Event& row : whole_.rows()) encoder_.add(row);
  if (!encoder_.empty()) append(encoder_.finish(0, 0));
}

void Sink::append(std::string_view chunk) {
  if (error_ || !check(append_to_file(path_of(segments_.back()), chunk))) return;
  segments_.back().size += chunk.size();
  size_ += chunk.size();
}

void Sink::discard_events() {
  for (const Segment& segment : segments_) {
    unlink(path_of(segment).c_str());
    size_ -= segment.size;
  }
  segments_ = {{0, 0}};
  whole_ = recent_ = {};
  paused_at_ = 0;
}

void Sink::close() {
  closed_ = true;
  write_state();
}

void Sink::write_state() {
  const char* state = error_ ? "failed" : closed_ ? "closed" : features_ ? "recording" : "paused";
  // The end of the last segment lets a reader notice a file that was cut between two chunks.
  const Segment end = closed_ ? segments_.back() : Segment{0, 0};
  char text[kStateSize];
  const int length = std::snprintf(
      text, sizeof text,
      R"({"state": "%s", "features": %d, "errno": %d, "crash_safe": %d, "overflowed": %d, "end": [%llu, %llu]})",
      state, features_, error_, crash_safe_, overflowed_, static_cast<unsigned long long>(end.number),
      static_cast<unsigned long long>(end.size));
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
  const std::string message = "opscope: recording stopped: cannot write to " + folder() + ": " +
                              std::strerror(error) +
                              ". The program goes on. Free some space, or use --keep or another folder.\n";
  [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, message.data(), message.size());
  return false;
}

std::string Sink::path_of(const Segment& segment) const {
  char name[32];
  std::snprintf(name, sizeof name, "/%08llu.events", static_cast<unsigned long long>(segment.number));
  return folder() + name;
}

}  // namespace opscope
