#include "python/recent_steps.h"

#include <array>

namespace opscope::python {
namespace {

constexpr size_t kMostKept = 10'000;

// The step's time, and then at the number of each phase up to the optimizer's, its part.
using Times = std::array<int64_t, 5>;

std::array<Times, kMostKept> g_steps;  // a ring
size_t g_count = 0;
Times g_current{};
int64_t g_last_end = 0, g_apart = 0;

// Mirrors `Band` in recording/session/step_lengths.py.
struct Band {
  int64_t steps, time, latest, distance;
};
std::array<Band, 128> g_bands;

// Two for each power of two.
size_t band_of(int64_t time) {
  constexpr uint64_t kRootOfTwo = 0xB504F333F9DE6484;  // times 2^63
  const int zeros = __builtin_clzll(time | 1);
  return 2 * (63 - zeros) + (static_cast<uint64_t>(time) << zeros >= kRootOfTwo);
}

PyObject* step_bands(PyObject*, PyObject*) {
  Owned found(PyList_New(0));
  for (size_t number = 0; found && number < g_bands.size(); ++number) {
    const Band& band = g_bands[number];
    if (!band.steps) continue;
    const Owned row(Py_BuildValue("nLLLL", Py_ssize_t(number), (long long)band.steps, (long long)band.time,
                                  (long long)g_count - band.latest, (long long)band.distance));
    if (!row || PyList_Append(found.get(), row.get()) < 0) return nullptr;
  }
  return found.release();
}

PyObject* newest_steps(PyObject*, PyObject* number) {
  const size_t wanted = PyLong_AsSize_t(number);
  if (PyErr_Occurred()) return nullptr;
  std::string rows;
  for (size_t step = g_count - std::min({wanted, g_count, kMostKept}); step < g_count; ++step)
    rows.append(reinterpret_cast<const char*>(g_steps[step % kMostKept].data()), sizeof(Times));
  return PyBytes_FromStringAndSize(rows.data(), rows.size());
}

}  // namespace

[[gnu::hot]] void recent_steps::add_phase(Phase phase, int64_t own_time) {
  if (phase == Phase::kOpscope || phase == Phase::kCheckpoint) g_apart += own_time;
  if (phase >= Phase::kData && phase <= Phase::kOptimizer) g_current[static_cast<size_t>(phase)] += own_time;
}

[[gnu::hot]] void recent_steps::end_step(int64_t now, int64_t call) {
  const int64_t began = std::exchange(g_last_end, wanted(kSteps) ? now : 0),
                apart = std::exchange(g_apart, 0);
  Times step = std::exchange(g_current, {});
  if (!began || !g_last_end) return;  // when the first step began is unknown
  step[0] = call ? call : std::max<int64_t>(now - began - apart, 0);
  g_steps[g_count++ % kMostKept] = step;
  Band& band = g_bands[band_of(step[0])];
  band = {band.steps + 1, band.time + step[0], int64_t(g_count), int64_t(g_count) - band.latest};
  __builtin_prefetch(&g_steps[(g_count + 1) % kMostKept]);
}

void recent_steps::forget() { g_count = 0, g_last_end = 0, g_bands = {}; }

PyMethodDef kRecentStepMethods[] = {
    {"newest_steps", newest_steps, METH_O, nullptr},
    {"step_bands", step_bands, METH_NOARGS, nullptr},
    {},
};

}  // namespace opscope::python
