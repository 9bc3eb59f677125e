#include "python/phases.h"

#include <cstdlib>
#include <vector>

#include "core/context_log.h"
#include "core/flat_map.h"
#include "core/gauges.h"
#include "gpu/tracer.h"
#include "python/inputs.h"
#include "python/recent_steps.h"

namespace opscope::python {
namespace {

// What can count as a step. The source of the highest rank seen so far is the "driver", whose calls count.
enum Rank { kNoRank, kBackwardRank, kModelRank, kOptimizerRank, kMarkedRank };

// Another source of the same rank takes over once the driver has been silent for this many of its steps.
constexpr int64_t kSilentSteps = 16;
constexpr int64_t kRareOptimizerRatio = 10;  // mirrors `RARE_RATIO` in analysis/run/step_calls.py
constexpr int64_t kShortestPauseWorthARow = 50'000;

struct Steps {
  int64_t next_number(Id name) { return counts[name]++; }

  FlatMap<Id, int64_t> counts;  // of each phase
  Rank rank = kNoRank;
  Id driver = 0;
  Id stand_in = 0;  // ends the steps while the driver is silent
  int64_t silence_of_stand_in = 0;
  int64_t done = 0, silence = 0, alarm = -1, last_mark = 0;
  int64_t batches = 0;  // fetched since the first step of an optimizer
  bool trains = false;
  bool is_cut_short = false;          // an error ended the call that was counted as the latest step
  const ThreadLog* thread = nullptr;  // that took the latest step
  bool takes_turns = false;           // steps have ended on more than one thread
};

Steps& g_steps = *new Steps;
std::atomic<int64_t> g_steps_ended{0}, g_last_step_end{0};
PyObject* g_on_alarm = nullptr;

struct StepCall {
  int64_t steps_left;
  PyObject* callback;
};
std::vector<StepCall>& g_step_calls = *new std::vector<StepCall>;

bool make_step_calls() {
  for (StepCall& call : g_step_calls) --call.steps_left;
  // A callback may add to the list, or let another thread in.
  for (size_t at = 0; at < g_step_calls.size();) {
    if (g_step_calls[at].steps_left > 0) {
      ++at;
      continue;
    }
    const Owned callback(g_step_calls[at].callback);
    g_step_calls.erase(g_step_calls.begin() + at);
    if (!call_unrecorded(callback.get(), {})) return false;
    at = 0;
  }
  return true;
}

// Chooses among optimizers that step at different rates, as `_pace_setter` in analysis/run/step_calls.py
// does afterwards.
bool sets_a_better_pace(int64_t count) {
  const int64_t done = g_steps.done, iterations = g_steps.batches + 1;
  if (!g_steps.batches) return count == 1 && done < kRareOptimizerRatio;
  return count > done && std::abs(count - iterations) + 1 < std::abs(done - iterations);
}

bool takes_over(Rank rank, int64_t count) {
  if (rank != g_steps.rank) return rank > g_steps.rank;
  // Of two optimizers or models that take turns, the later one ends the step.
  if (count == 1 && g_steps.done == 1) return true;
  // A model that is called now and then, such as a metric, yields to the one of the loop.
  if (rank == kModelRank && count > g_steps.done + 1) return true;
  if (rank == kOptimizerRank && sets_a_better_pace(count)) return true;
  return ++g_steps.silence > kSilentSteps && count > g_steps.done;
}

// The model or optimizer of a later stage may never reach the driver's count, and its calls are steps too.
bool stands_in(Rank rank, Id name) {
  return rank == g_steps.rank && (name == g_steps.stand_in || ++g_steps.silence_of_stand_in >= kSilentSteps);
}

[[gnu::hot]] bool count_step(Rank rank, Id name, int64_t count, int64_t duration = 0) {
  const bool drives = name == g_steps.driver || takes_over(rank, count);
  if (!drives && !stands_in(rank, name)) return true;
  const bool miscounted = drives && (rank > g_steps.rank ? g_steps.done > 0 : count < g_steps.done);
  if (drives) g_steps.rank = rank, g_steps.driver = name, g_steps.done = count, g_steps.silence = 0;
  g_steps.stand_in = drives ? 0 : name, g_steps.silence_of_stand_in = 0;
  g_steps_ended.store(steps_ended() + 1, std::memory_order_relaxed);
  g_steps.is_cut_short = PyErr_Occurred();
  ThreadLog& thread = this_thread();
  g_steps.takes_turns |= g_steps.thread && g_steps.thread != &thread;
  g_steps.thread = &thread;
  const int64_t now = clock::now();
  g_last_step_end.store(now, std::memory_order_relaxed);
  if (miscounted) recent_steps::forget();
  recent_steps::end_step(now, g_steps.takes_turns && rank == kModelRank ? duration : 0);
  gauges::measure_machine(thread, now);
  if (!make_step_calls()) return false;
  if (!drives || !g_on_alarm || !(miscounted || (g_steps.alarm >= 0 && count >= g_steps.alarm))) return true;
  const Owned done(PyLong_FromLongLong(count));
  return done && call_unrecorded(g_on_alarm, {done.get(), miscounted ? Py_True : Py_False});
}

void begin_engine_phase(Phase phase, Id name, bool in_graph, bool in_operator) {
  ThreadLog& thread = this_thread();
  begin_phase(thread, phase, name, true);
  Context inner = thread.context;
  inner.in_graph |= in_graph;
  inner.depth += in_operator;
  thread.set_context(inner);
}

PyObject* begin_phase_method(PyObject*, PyObject* arguments) {
  int phase, in_graph, in_operator;
  Id name;
  if (!PyArg_ParseTuple(arguments, "iIpp", &phase, &name, &in_graph, &in_operator)) return nullptr;
  begin_engine_phase(Phase(phase), name, in_graph, in_operator);
  Py_RETURN_NONE;
}

PyObject* end_phase_method(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  CallInputs inputs;
  for (Py_ssize_t at = 0; at < count; ++at) inputs.add(arguments[at]);
  const int64_t ended = steps_ended();
  if (!end_phase(this_thread(), count ? inputs.define(-1, -1) : 0) || !inputs.show()) return nullptr;
  if (steps_ended() != ended) g_steps.is_cut_short = is_handling_an_error();
  Py_RETURN_NONE;
}

// `bound` is the method, the phases' names by the id of their engine, and what to call for any other engine.
PyObject* run_lightly(PyObject* bound, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  const Owned engine(PyLong_FromVoidPtr(count ? arguments[0] : nullptr));
  PyObject* const name = engine ? PyDict_GetItem(PyTuple_GET_ITEM(bound, 1), engine.get()) : nullptr;
  if (!name)
    return engine ? PyObject_Vectorcall(PyTuple_GET_ITEM(bound, 2), arguments, count, keywords) : nullptr;
  begin_engine_phase(Phase::kForward, static_cast<Id>(PyLong_AsUnsignedLong(name)), false, true);
  PyObject* result = PyObject_Vectorcall(PyTuple_GET_ITEM(bound, 0), arguments, count, keywords);
  if (!result) return end_phase(this_thread()), nullptr;
  if (!Owned(end_phase_method(nullptr, arguments + 2, count > 2))) Py_CLEAR(result);
  return result;
}

PyObject* timing_light_runs(PyObject*, PyObject* arguments) {
  static PyMethodDef definition = {"run", as_method(run_lightly), METH_FASTCALL | METH_KEYWORDS, nullptr};
  PyObject *method, *names, *otherwise;
  if (!PyArg_ParseTuple(arguments, "OO!O", &method, &PyDict_Type, &names, &otherwise)) return nullptr;
  const Owned function(PyCFunction_New(&definition, arguments));
  return function ? PyInstanceMethod_New(function.get()) : nullptr;
}

PyObject* mark_step(PyObject*, PyObject*) {
  if (!g_steps.last_mark) Py_RETURN_NONE;
  static const Id name = recorder::define_name(SpanKind{}, "step", "step");
  const int64_t number = g_steps.next_number(name);
  const int64_t now = clock::now(), duration = std::max<int64_t>(now - g_steps.last_mark, 0);
  if (wanted(kSteps)) {
    gauges::pass_edge(this_thread(), now);
    this_thread().emit(kPhases, kSteps, {g_steps.last_mark, duration, 0}, name, int64_t(Phase::kStep),
                       number);
  }
  gpu::cut_sums();
  const bool was_recording = wanted(kSteps);
  const bool finished = count_step(kMarkedRank, name, number + 1);
  // The time that it takes to open a window belongs to no step.
  g_steps.last_mark = wanted(kSteps) == was_recording ? now : clock::now();
  return finished ? Py_NewRef(Py_None) : nullptr;
}

PyObject* restart_steps(PyObject*, PyObject* on_alarm) {
  g_steps = {};
  recent_steps::forget();
  for (const StepCall& call : std::exchange(g_step_calls, {})) Py_DECREF(call.callback);
  if (on_alarm != Py_None) g_steps.last_mark = clock::now();
  Py_XSETREF(g_on_alarm, on_alarm == Py_None ? nullptr : Py_NewRef(on_alarm));
  Py_RETURN_NONE;
}

PyObject* set_step_alarm(PyObject*, PyObject* arguments) {
  long long alarm;
  if (!PyArg_ParseTuple(arguments, "L", &alarm)) return nullptr;
  g_steps.alarm = alarm;
  Py_RETURN_NONE;
}

PyObject* call_after_steps(PyObject*, PyObject* arguments) {
  long long count;
  PyObject* callback;
  if (!PyArg_ParseTuple(arguments, "LO", &count, &callback)) return nullptr;
  g_step_calls.push_back({std::max<int64_t>(count, 1), Py_NewRef(callback)});
  Py_RETURN_NONE;
}

PyObject* steps_done(PyObject*, PyObject*) { return PyLong_FromLongLong(g_steps.done); }

PyObject* steps_ended_method(PyObject*, PyObject*) { return PyLong_FromLongLong(steps_ended()); }

PyObject* source_of_steps(PyObject*, PyObject*) {
  return PyLong_FromUnsignedLong(g_steps.stand_in ? g_steps.stand_in : g_steps.driver);
}

PyObject* is_step_cut_short(PyObject*, PyObject*) { return PyBool_FromLong(g_steps.is_cut_short); }

PyObject* steps_in_several_threads(PyObject*, PyObject*) { return PyBool_FromLong(g_steps.takes_turns); }

PyObject* note_training(PyObject*, PyObject*) {
  g_steps.trains = true;
  Py_RETURN_NONE;
}

PyObject* on_collection(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  static int64_t started = 0;
  if (count != 2 || !PyUnicode_Check(arguments[0]) || !PyDict_Check(arguments[1])) Py_RETURN_NONE;
  const int64_t now = clock::now();
  if (PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
    started = now;
  } else if (const int64_t start = std::exchange(started, 0);
             start && now - start >= kShortestPauseWorthARow) {
    PyObject* generation = PyDict_GetItemString(arguments[1], "generation");
    const std::string label = "generation " + std::to_string(generation ? PyLong_AsLong(generation) : 0);
    const Id name = recorder::define_name(SpanKind{}, "gc", label);
    this_thread().emit(kPhases, kSteps, {start, now - start, 0}, name, int64_t(Phase::kGc),
                       g_steps.next_number(name));
  }
  Py_RETURN_NONE;
}

}  // namespace

int64_t steps_ended() { return g_steps_ended.load(std::memory_order_relaxed); }

bool has_taken_steps() { return g_last_step_end.load(std::memory_order_relaxed) >= recorder::open_since(); }

int64_t training_steps() { return g_steps.trains ? steps_ended() : 0; }

[[gnu::hot]] void begin_phase(ThreadLog& thread, Phase phase, Id name, bool drives_steps) {
  const Phase outer = thread.context.phase;
  // What runs while compiling or loading data is part of that, whatever it looks like.
  const bool subsumed = phase == outer || outer == Phase::kCompile || thread.muted ||
                        (phase == Phase::kForward && outer != Phase::kNone && outer != Phase::kOptimizer);
  if (subsumed) phase = Phase::kNone;
  const bool recorded = phase != Phase::kNone && wanted(kSteps);
  const Nesting::Open interval = thread.phases.open(recorded || context_log::g_keeping ? clock::now() : 0);
  if (recorded) gauges::pass_edge(thread, interval.start), gpu::cut_sums();
  thread.open_phases.push_back({interval, thread.context, name, phase, drives_steps, recorded});
  if (phase != Phase::kNone) thread.context.phase = phase;
}

[[gnu::hot]] bool end_phase(ThreadLog& thread, Id detail) {
  if (thread.open_phases.empty()) return true;
  const OpenPhase open = thread.open_phases.back();
  thread.open_phases.pop_back();
  thread.set_context(open.outer);
  if (open.phase == Phase::kNone) return true;
  const int64_t number = g_steps.next_number(open.name);
  int64_t duration = 0;
  if (open.recorded) {
    const Nesting::Closed interval =
        thread.phases.close(open.interval, gauges::pass_edge(thread, clock::now()));
    thread.emit(kPhases, kSteps, interval, open.name, static_cast<int64_t>(open.phase), number, detail);
    duration = interval.duration;
    recent_steps::add_phase(open.phase, duration - interval.nested);
    gpu::cut_sums();
  }
  if (const int64_t start = open.interval.start; start && context_log::g_keeping)
    context_log::note(thread, start, clock::now() - start, context_log::kPhase, int64_t(open.phase));
  if (open.phase == Phase::kData && g_steps.rank == kOptimizerRank) ++g_steps.batches;
  if (!open.drives_steps) return true;
  if (open.phase == Phase::kOptimizer) return count_step(kOptimizerRank, open.name, number + 1);
  if (g_steps.trains) return true;
  // Without an optimizer, backward is part of the step that the model's call began.
  if (open.phase == Phase::kBackward && g_steps.rank == kModelRank) g_steps.is_cut_short = PyErr_Occurred();
  if (open.phase == Phase::kForward) return count_step(kModelRank, open.name, number + 1, duration);
  if (open.phase == Phase::kBackward) return count_step(kBackwardRank, open.name, number + 1);
  return true;
}

PyMethodDef kPhaseMethods[] = {
    {"begin_phase", begin_phase_method, METH_VARARGS, nullptr},
    {"end_phase", as_method(end_phase_method), METH_FASTCALL, nullptr},
    {"timing_light_runs", timing_light_runs, METH_VARARGS, nullptr},
    {"mark_step", mark_step, METH_NOARGS, nullptr},
    {"restart_steps", restart_steps, METH_O, nullptr},
    {"set_step_alarm", set_step_alarm, METH_VARARGS, nullptr},
    {"call_after_steps", call_after_steps, METH_VARARGS, nullptr},
    {"steps_done", steps_done, METH_NOARGS, nullptr},
    {"steps_ended", steps_ended_method, METH_NOARGS, nullptr},
    {"source_of_steps", source_of_steps, METH_NOARGS, nullptr},
    {"is_step_cut_short", is_step_cut_short, METH_NOARGS, nullptr},
    {"steps_in_several_threads", steps_in_several_threads, METH_NOARGS, nullptr},
    {"note_training", note_training, METH_NOARGS, nullptr},
    {"on_collection", as_method(on_collection), METH_FASTCALL, nullptr},
    {},
};

}  // namespace opscope::python
