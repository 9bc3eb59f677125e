// What the parts of the recorder share: recorder.cpp has its sinks and definitions, thread_log.cpp its
// threads and their rings, and draining.cpp the way from a ring to a sink.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <tuple>

#include "core/new_definitions.h"
#include "core/recorder.h"
#include "core/writer.h"

namespace opscope::recorder {

using Lock = std::lock_guard<std::mutex>;

// These run in a round of the writer.
int64_t tick();
void gather_rings();
void save_definitions();
void commit();
Mapping map_in_home(const std::string& name, size_t size);
void settle_home();  // sets up the mapped definitions once another sink, or none, is the home

struct UnwrittenName {
  int thread_id = 0;
  std::string name;
};

// What a forked child abandons.
struct State {
  std::map<int, uint16_t> features;  // of each open sink
  std::vector<ThreadLog*> logs, idle_logs;
  // By the remainder of the thread's id. A thread that lasts gets sampled, and so has its name written, long
  // before another takes its place.
  std::array<UnwrittenName, 1024> unwritten_names;
  Mapping spare_pages;
  NewDefinitions new_definitions;
  uint64_t ring_slots = Ring::kMostSlots;
  bool is_sparing = false;
  bool is_light = false, follows_layers = false, has_rings_in_files = false, is_crash_safe = false;
  History<bool> was_light;
  uint64_t detail_events = 0, detail_events_at_tick = 0;
  int overflow_told_to = 0;  // the newest sink when an overflow was last reported
  size_t definitions_at_fork = 0, definitions_saved = 0;

  // Only a round of the writer uses these.
  std::map<int, Sink> sinks;  // the first is the "home", whose folder holds the mapped files
  std::vector<std::string> mapped_files;
  std::vector<std::tuple<ThreadLog*, uint64_t, uint64_t>> written;  // a log, its ring's number, a position
  Writer writer{{tick, gather_rings, save_definitions, commit}};
};

// Never destroyed: other threads may record while the process exits.
inline std::mutex& g_lock = *new std::mutex;
inline Definitions& g_definitions = *new Definitions;
inline State* g_state = new State;

// These need the lock.
void publish_features();
Id define_locked(const Definition& definition);
void gather(ThreadLog& log);  // copies its ring's new events for the writer
void gather_all();
void drop_ring(ThreadLog& log);  // only for its owner, who writes without the lock

// These take the lock themselves.
bool wait_briefly(Writer::Ticket ticket);
void wait_for_a_round();
void bound_backlog();

}  // namespace opscope::recorder
