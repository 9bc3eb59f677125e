// Moves events and definitions to the sinks, in the writer's rounds.
#include "core/event_copy.h"
#include "core/recorder_state.h"

namespace opscope::recorder {
namespace {

// While the disk is stuck, events wait in memory. Past this the program waits, so that none is lost.
constexpr size_t kLargestBacklog = 256 << 20;
// Each round costs the program a little. Events in mapped rings are safe and can be read, so they may wait.
constexpr int64_t kPeriod = 100'000'000, kLightPeriod = 500'000'000;
// A watchdog may be ending the process because that very disk is stuck.
constexpr std::chrono::seconds kPatienceAtExit{5};

}  // namespace

void gather(ThreadLog& log) {
  const uint64_t to = log.ring ? log.ring->written.load(std::memory_order_acquire) : log.gathered;
  if (to == log.gathered) return;
  const auto copy = std::make_shared<EventCopy>(to - log.gathered, g_state->spare_pages);
  for (Event& event : *copy)
    g_state->detail_events += is_detail(event = log.ring->events[log.gathered++ & log.slot_mask]);
  g_state->writer.post(
      [copy, &log, ring = log.ring_number, to, is_light = g_state->is_light] {
        for (auto& [handle, sink] : g_state->sinks) {
          for (const Event& event : *copy) sink.offer(event);
          sink.flush(ring, ring ? to : 0, !is_light);
        }
        g_state->written.emplace_back(&log, ring, to);
        Lock lock(g_lock);
        copy->give_back(g_state->spare_pages);
      },
      copy->bytes());
}

void gather_all() {
  for (ThreadLog* log : g_state->logs) gather(*log);
}

int64_t tick() {
  for (auto& [handle, sink] : g_state->sinks) sink.poll();
  Lock lock(g_lock);
  clock::steer();
  const bool has_detail =
      std::exchange(g_state->detail_events_at_tick, g_state->detail_events) != g_state->detail_events;
  return (g_state->is_light || !has_detail) && g_state->is_crash_safe ? kLightPeriod : kPeriod;
}

void gather_rings() {
  Lock lock(g_lock);
  gather_all();
}

void save_definitions() {
  size_t count = 0;
  for (auto& [handle, sink] : g_state->sinks) {
    std::unique_lock lock(g_lock);
    const size_t reached = g_definitions.size();
    const std::string bytes = g_definitions.encoded_after(sink.definition_count());
    lock.unlock();
    sink.write_definitions(bytes, reached);
    if (!count) count = reached;
  }
  if (!count) return;
  Lock lock(g_lock);
  g_state->definitions_saved = count;
  g_state->new_definitions.set_saved(g_state->sinks.begin()->second.definition_bytes());
}

void commit() {
  for (auto& [handle, sink] : g_state->sinks) sink.commit();
  Lock lock(g_lock);
  for (const auto& [log, ring, position] : g_state->written) {
    // A ring in memory has no number, and may have been replaced by another such.
    if (log->ring && log->ring_number == ring && position <= log->gathered)
      log->ring->drained.store(position, std::memory_order_release);
  }
  g_state->written.clear();
  g_state->ring_slots = Ring::kMostSlots;
  for (auto& [handle, sink] : g_state->sinks) {
    g_state->ring_slots = std::min(g_state->ring_slots, sink.ring_slots());
    if (sink.error() && g_state->features.count(handle)) g_state->features[handle] = 0;
  }
  g_state->is_crash_safe = g_state->sinks.size() == 1 && g_state->sinks.begin()->second.is_crash_safe();
  g_state->new_definitions.set_behind(g_state->writer.is_stalled());
  publish_features();
}

Mapping map_in_home(const std::string& name, size_t size) {
  if (g_state->sinks.empty()) return Mapping("", size);
  Sink& home = g_state->sinks.begin()->second;
  const bool has_room = home.make_room_to_map(size);
  Mapping mapping(has_room ? g_state->mapped_files.emplace_back(home.folder() + "/" + name) : "", size);
  if (!mapping.in_file()) home.set_crash_safe(false);
  return mapping;
}

void settle_home() {
  NewDefinitions fresh;
  size_t saved = 0;
  bool may_map = false;
  if (!g_state->sinks.empty()) {
    Sink& home = g_state->sinks.begin()->second;
    home.set_crash_safe(may_map = home.may_map());
    const size_t size = std::max<size_t>(home.ring_slots() * sizeof(Event) / 4, Quota::kBlock);
    if (may_map) fresh = {map_in_home("definitions.ring", size), size, home.definition_bytes()};
    saved = home.definition_count();
  }
  Lock lock(g_lock);
  if (fresh.is_mapped()) fresh.append(g_definitions.encoded_after(saved));
  std::swap(g_state->new_definitions, fresh);
  g_state->has_rings_in_files = may_map;
}

bool wait_briefly(Writer::Ticket ticket) {
  if (g_state->writer.wait_briefly(ticket)) return true;
  Lock lock(g_lock);
  g_state->new_definitions.set_behind(true);
  return false;
}

void wait_for_a_round() {
  wait_briefly(g_state->writer.post([] {}));
}

void save_before_exit() {
  if (open_since()) g_state->writer.finish_within(kPatienceAtExit);
}

void bound_backlog() {
  if (g_state->writer.backlog() > kLargestBacklog) g_state->writer.run_now([] {});
}

}  // namespace opscope::recorder
