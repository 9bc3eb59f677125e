// Gives each thread a log and a ring, and takes them back when it ends or the process forks.
#include <pthread.h>

#include "core/recorder_state.h"

namespace opscope {

__thread ThreadLog* t_log = nullptr;

struct LateRing {
  Mapping mapping;
  uint64_t number, slots;
  uint32_t generation;
  std::atomic<bool> is_ready{false};
};

using namespace recorder;

namespace {

uint64_t g_last_ring = 0;
pthread_key_t g_thread_exit;

void replace_ring(ThreadLog& log) {
  std::unique_lock lock(g_lock);
  std::shared_ptr<LateRing> next = log.late_ring;
  gather(log);
  drop_ring(log);
  if (g_state->features.empty()) return;
  const uint32_t generation = g_generation.load(std::memory_order_relaxed);
  if (!next || !next->is_ready || next->generation != generation) {
    next = std::make_shared<LateRing>();
    next->number = ++g_last_ring, next->slots = g_state->ring_slots, next->generation = generation;
    lock.unlock();
    const auto take = [next](Mapping mapping) { next->mapping = std::move(mapping), next->is_ready = true; };
    const size_t size = Ring::kHeadSize + next->slots * sizeof(Event);
    if (auto mapping = map_file(std::to_string(next->number) + ".ring", size, take))
      take(std::move(*mapping));
    lock.lock();
  }
  if (next->is_ready) {
    log.mapping = std::move(next->mapping), log.ring_number = next->number;
  } else {
    log.mapping = Mapping("", Ring::kHeadSize + next->slots * sizeof(Event)), log.late_ring = next;
  }
  log.generation = generation;
  log.ring = reinterpret_cast<Ring*>(log.mapping.data());
  if (log.ring) log.ring->slots = next->slots, log.ring->track = log.track;
  log.show_place();
  log.slot_mask = next->slots - 1;
}

UnwrittenName& place_of_name(int thread_id) {
  return g_state->unwritten_names[thread_id % g_state->unwritten_names.size()];
}

void write_name(int thread_id) {
  UnwrittenName& found = place_of_name(thread_id);
  if (found.thread_id != thread_id) return;
  found.thread_id = 0;
  define_locked({Defined::kThreadName, {thread_id, 1}, {found.name}});
}

void identify_thread(ThreadLog& log) {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  log.thread_id = this_thread_id();
  log.turn = {}, log.next_turn_reading = 0;
  // PyTorch runs a device's backward pass on such a thread, and a light step has no operator to say so.
  if (std::string_view(name).rfind("pt_autograd_", 0) == 0) log.context.phase = Phase::kBackward;
  log.track = define_locked({Defined::kTrack, {log.thread_id}});
  if (log.ring) log.ring->track = log.track;
  define_locked({Defined::kThreadName, {log.thread_id, 0}, {name}});
  write_name(log.thread_id);
}

// A key's destructor runs after those of `thread_local` objects, which may still free tensors.
void retire_thread(void* argument) {
  auto& log = *static_cast<ThreadLog*>(argument);
  t_log = nullptr;
  Lock lock(g_lock);
  log.set_context({});
  log.operators.clear();
  log.open_phases.clear();
  log.linked_sequence = 0;
  log.module = nullptr;
  log.payer = nullptr;
  log.muted = false;
  log.thread_id = 0;
  if (log.generation != g_generation.load(std::memory_order_relaxed)) gather(log), drop_ring(log);
  g_state->idle_logs.push_back(&log);
}

void start_over_in_child() {
  g_features.store(0, std::memory_order_relaxed);
  g_held_back.store(0, std::memory_order_relaxed);
  g_steps_are_light.store(false, std::memory_order_relaxed);
  g_open_since = 0;
  clock::release();
  // The mappings are shared with the parent, which goes on using them.
  for (ThreadLog* log : g_state->logs) drop_ring(*log);
  // The child inherits only saved definitions. It writes the others itself, as its parent might never do so.
  const size_t saved = g_state->definitions_saved;
  g_state = new State;
  g_state->definitions_at_fork = g_state->definitions_saved = saved;
  if (t_log) {
    g_state->logs.push_back(t_log);
    identify_thread(*t_log);
  }
  g_lock.unlock();
}

[[maybe_unused]] const bool g_hooks_installed = [] {
  pthread_key_create(&g_thread_exit, retire_thread);
  return pthread_atfork([] { g_lock.lock(); }, [] { g_lock.unlock(); }, start_over_in_child) == 0;
}();

}  // namespace

void recorder::drop_ring(ThreadLog& log) {
  log.ring = nullptr;
  log.mapping = {};
  log.late_ring = nullptr;
  log.written = log.limit = log.gathered = log.ring_number = 0;
}

Id recorder::define_thread(int thread_id) {
  const Id track = define({Defined::kTrack, {thread_id}});
  Lock lock(g_lock);
  write_name(thread_id);
  return track;
}

[[gnu::hot]] void recorder::name_thread(std::string_view name) {
  const int thread_id = this_thread_id();
  // A tracer of calls or of the heap has given the thread its track by now.
  if (!steps_are_light() || wanted(kPythonCalls | kPythonHeap))
    return void(define({Defined::kThreadName, {thread_id, 1}, {name}}));
  Lock lock(g_lock);
  UnwrittenName& place = place_of_name(thread_id);
  place.thread_id = thread_id, place.name = name;
}

void recorder::for_each_thread(const std::function<void(ThreadLog&)>& use) {
  Lock lock(g_lock);
  for (ThreadLog* log : g_state->logs) {
    if (log->thread_id) use(*log);
  }
}

ThreadLog& adopt_thread() {
  Lock lock(g_lock);
  if (g_state->idle_logs.empty()) {
    t_log = g_state->logs.emplace_back(new ThreadLog);
  } else {
    t_log = g_state->idle_logs.back();
    g_state->idle_logs.pop_back();
  }
  identify_thread(*t_log);
  pthread_setspecific(g_thread_exit, t_log);
  return *t_log;
}

bool ThreadLog::make_room() {
  if (!ring || generation != g_generation.load(std::memory_order_relaxed) ||
      (late_ring && late_ring->is_ready)) {
    replace_ring(*this);
    if (!ring) return false;
  }
  const uint64_t slots = slot_mask + 1, stride = slots / 4;
  limit = written + (late_ring ? 1 : stride);  // so that its file is taken as soon as it is there
  if (written % stride) return true;
  const uint64_t waiting = written - ring->drained.load(std::memory_order_acquire);
  if (waiting + stride > slots) {
    // The writer has fallen behind. If it does not catch up, the copies in memory are the only ones.
    {
      Lock lock(g_lock);
      gather(*this);
    }
    wait_for_a_round();
    bound_backlog();
  } else if (waiting >= 2 * stride) {  // each wake costs a trip to the filesystem
    g_state->writer.wake();
  }
  return true;
}

}  // namespace opscope
