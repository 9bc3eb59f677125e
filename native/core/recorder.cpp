#include "core/recorder.h"

#include <unistd.h>

#include <cstring>

#include "core/recorder_state.h"

namespace opscope {

std::atomic<uint16_t> g_features{0}, g_held_back{0};
std::atomic<bool> g_steps_are_light{false};
std::atomic<uint32_t> g_generation{1};

namespace recorder {
namespace {

int g_last_sink = 0;
std::atomic<int64_t> g_last_pause{0};
std::atomic<bool> g_has_light_steps{false};

void post_overflow() {
  if (std::exchange(g_state->overflow_told_to, g_last_sink) == g_last_sink) return;
  g_state->writer.post([] {
    for (auto& [handle, sink] : g_state->sinks) sink.note_overflow();
  });
}

}  // namespace

std::atomic<int64_t> g_open_since{0};

void publish_features() {
  uint16_t features = 0;
  for (const auto& [handle, own] : g_state->features) features |= own;
  if (g_state->follows_layers) features |= kOperators | kGraphOperators | kLayers;
  const uint16_t held =
      g_state->is_light && !g_state->follows_layers ? features & (kDetailFeatures | kMemory) : 0;
  g_held_back.store(held, std::memory_order_relaxed);
  g_features.store(features & ~(held & kDetailFeatures), std::memory_order_relaxed);
  // A recording that asks for no detail has no detailed start, or it would cost more than the default.
  const bool has_no_detail = (features & kSteps) && !(features & (kDetailFeatures | kMemory | kPythonCalls));
  g_steps_are_light.store(held || (g_state->is_sparing && has_no_detail), std::memory_order_relaxed);
}

Id define_locked(const Definition& definition) {
  const size_t before = g_definitions.size();
  const Id id = g_definitions.add(definition);
  if (id > before) g_state->new_definitions.append(g_definitions.encoded(id));
  if (!id) post_overflow();
  return id;
}

Id define(const Definition& definition) {
  std::unique_lock lock(g_lock);
  const size_t before = g_definitions.size();
  const Id id = define_locked(definition);
  const NewDefinitions& fresh = g_state->new_definitions;
  const bool is_at_risk = g_state->has_rings_in_files && (!fresh.is_mapped() || fresh.is_filling_up());
  lock.unlock();
  if (id > before && is_at_risk && !g_state->writer.is_stalled()) wait_for_a_round();
  return id;
}

Id define_name(SpanKind kind, std::string_view category, std::string_view name) {
  return define({Defined::kName, {static_cast<int64_t>(kind)}, {category, name}});
}

std::string encoded_definition(Id id) {
  Lock lock(g_lock);
  return id && id <= g_definitions.size() ? std::string(g_definitions.encoded(id)) : "";
}

std::string name_of(Id name) {
  const std::string bytes = encoded_definition(name);
  constexpr size_t kSizesAt = 13, kTextsAt = 25;
  uint32_t sizes[2] = {};
  if (bytes.size() < kTextsAt) return "";
  std::memcpy(sizes, &bytes[kSizesAt], sizeof sizes);
  return bytes.substr(kTextsAt + sizes[0], sizes[1]);
}

size_t definitions_at_fork() {
  Lock lock(g_lock);
  return g_state->definitions_at_fork;
}

bool has_light_steps() { return g_has_light_steps.load(std::memory_order_relaxed); }

void set_sparing(bool on) {
  Lock lock(g_lock);
  g_state->is_sparing = on;
  publish_features();
}

void set_detail(bool on) {
  if (!on) g_has_light_steps = true;
  Lock lock(g_lock);
  gather_all();  // so that thinning knows which stretches have detail
  if (std::exchange(g_state->is_light, !on) != !on) g_state->was_light.set(clock::now(), !on);
  publish_features();
}

void follow_layers(bool on) {
  Lock lock(g_lock);
  g_state->follows_layers = on;
  publish_features();
}

uint64_t detail_events() {
  Lock lock(g_lock);
  if (!g_state->is_light) gather_all();
  return g_state->detail_events;
}

int open(SinkOptions options, bool is_patient) {
  std::unique_lock lock(g_lock);
  gather_all();
  const int handle = ++g_last_sink;
  if (g_state->features.empty()) {
    g_generation.fetch_add(1, std::memory_order_relaxed);
    clock::anchor();
    g_open_since = clock::now();
  }
  g_state->features[handle] = 0;
  const Writer::Ticket ticket = g_state->writer.post([handle, options = std::move(options)] {
    g_state->sinks.emplace(handle, options);
    save_definitions();
    if (g_state->sinks.size() == 1) settle_home();
  });
  lock.unlock();
  if (is_patient) g_state->writer.run_now([] {});
  start_draining();
  if (!is_patient) wait_briefly(ticket);
  return handle;
}

void close(int handle) {
  g_state->writer.run_now([&] {
    const auto found = g_state->sinks.find(handle);
    if (found == g_state->sinks.end()) return;
    found->second.close();
    const bool was_home = found == g_state->sinks.begin();
    g_state->sinks.erase(found);
    if (was_home) {
      for (const std::string& path : std::exchange(g_state->mapped_files, {})) unlink(path.c_str());
      settle_home();
    }
    Lock lock(g_lock);
    g_state->features.erase(handle);
    if (was_home) {
      g_generation.fetch_add(1, std::memory_order_relaxed);
      gather_all();
      for (ThreadLog* log : g_state->idle_logs) drop_ring(*log);
      if (t_log) drop_ring(*t_log);
    }
    if (!g_state->features.empty()) return;
    g_open_since = 0;
    g_has_light_steps = g_state->is_light = false;
    g_state->was_light = {};
  });
  if (!open_since()) stop_draining();
}

bool stop_draining(bool is_patient) {
  if (!g_state->writer.stop(is_patient)) return false;
  Lock lock(g_lock);
  clock::release();
  return true;
}

void start_draining() {
  // Without the thread, each ring is still drained by its owner, and the system clock keeps time.
  if (!g_state->writer.start() || !open_since()) return;
  Lock lock(g_lock);
  clock::steer();
}

namespace {

Writer::Job on_sink(int handle, std::function<void(Sink&)> use) {
  return [handle, use = std::move(use)] {
    if (const auto found = g_state->sinks.find(handle); found != g_state->sinks.end()) {
      use(found->second);
      found->second.flush(0, 0, true);
    }
  };
}

}  // namespace

void with_sink(int handle, const std::function<void(Sink&)>& use) {
  g_state->writer.run_now(on_sink(handle, use));
}

void post_to_sink(int handle, std::function<void(Sink&)> use) {
  gather_rings();
  wait_briefly(g_state->writer.post(on_sink(handle, std::move(use))));
}

void set_features(int handle, uint16_t features) {
  std::unique_lock lock(g_lock);
  const auto found = g_state->features.find(handle);
  if (found == g_state->features.end()) return;
  gather_all();
  const int64_t now = clock::now();
  if (std::exchange(found->second, features) && !features) g_last_pause.store(now, std::memory_order_relaxed);
  const Writer::Ticket ticket =
      g_state->writer.post(on_sink(handle, [=](Sink& sink) { sink.set_features(features, now); }));
  publish_features();
  lock.unlock();
  wait_briefly(ticket);
}

int write_file(std::function<int()> write) {
  const auto error = std::make_shared<int>(0);
  return wait_briefly(g_state->writer.post([error, write = std::move(write)] { *error = write(); })) ? *error
                                                                                                     : 0;
}

std::optional<Mapping> map_file(std::string name, size_t size, std::function<void(Mapping)> late) {
  struct Handover {
    Mapping mapping;
    std::atomic<bool> is_settled{false};  // by the writer having it, or by the caller giving up
  };
  const auto handover = std::make_shared<Handover>();
  const uint32_t generation = g_generation.load(std::memory_order_relaxed);
  wait_briefly(g_state->writer.post([=, name = std::move(name), late = std::move(late)] {
    // The file goes when its sink closes, and must not be made in the next one's folder.
    const bool is_current = generation == g_generation.load(std::memory_order_relaxed);
    handover->mapping = is_current ? map_in_home(name, size) : Mapping("", size);
    if (handover->is_settled.exchange(true)) late(std::move(handover->mapping));
  }));
  if (!handover->is_settled.exchange(true)) return std::nullopt;
  return std::move(handover->mapping);
}

void note_overflow() {
  Lock lock(g_lock);
  post_overflow();
}

void write_late(const std::vector<LateEvent>& events) {
  // In pieces, since the program's threads need the lock too.
  constexpr size_t kAtOnce = 2048;
  for (size_t first = 0; first < events.size(); first += kAtOnce) {
    std::vector<LateEvent> kept;
    Lock lock(g_lock);
    for (size_t at = first; at < std::min(first + kAtOnce, events.size()); ++at) {
      const LateEvent& late = events[at];
      if (late.event.feature & kCollectives || !g_state->was_light.at(late.moment)) kept.push_back(late);
    }
    const size_t bytes = kept.capacity() * sizeof(LateEvent);
    g_state->writer.post(
        [kept = std::move(kept), is_light = g_state->is_light] {
          for (auto& [handle, sink] : g_state->sinks) {
            for (const LateEvent& late : kept) sink.offer_late(late);
            sink.flush(0, 0, !is_light);
          }
        },
        bytes);
  }
  if (!events.empty()) wait_for_a_round();
  bound_backlog();
}

int64_t last_pause() { return g_last_pause.load(std::memory_order_relaxed); }

}  // namespace recorder
}  // namespace opscope
