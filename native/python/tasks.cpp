// Makes a lane of each asyncio task, from the callbacks that an event loop schedules and runs.
//
// A task is woken through a chain of callbacks. Each passes on the point that scheduled it, so the edge
// comes from the task or thread that began the chain. A timer's or a socket's chain has none.
#include <cstring>
#include <unordered_map>
#include <vector>

#include "python/stacks.h"
#include "python/wait_log.h"
#include "python/watch.h"

namespace opscope::python {
namespace {

using namespace wait_log;

constexpr size_t kMostCauses = 100'000;  // cancelled callbacks never run, and leave theirs behind
constexpr Py_ssize_t kMostGathered = 64;
constexpr int64_t kClient = -1;  // as the task of a cause with no track

PyObject* g_task_types = nullptr;  // a tuple
auto& g_causes = *new std::unordered_map<const PyObject*, Point>;

Owned owner_of(PyObject* callback) {
  if (!callback) return nullptr;
  if (PyMethod_Check(callback)) return Owned(Py_NewRef(PyMethod_GET_SELF(callback)));
  const bool has_owner =
      PyCFunction_Check(callback) || std::strstr(Py_TYPE(callback)->tp_name, "TaskStepMethWrapper");
  return has_owner ? attribute(callback, OPSCOPE_NAME("__self__")) : nullptr;
}

bool is_task(PyObject* object) {
  for (Py_ssize_t at = 0; object && at < PyTuple_GET_SIZE(g_task_types); ++at) {
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(g_task_types, at))))
      return true;
  }
  return false;
}

// The transport of an accepted connection knows its server.
bool has_a_client(PyObject* owner) {
  const Owned server = attribute(owner, OPSCOPE_NAME("_server"));
  return server && server.get() != Py_None && attribute(owner, OPSCOPE_NAME("_sock_fd"));
}

void write_resumption(PyObject* task, const Point& cause) {
  const Point me = here(clock::now());
  if (!has_room(me.time)) return;
  if (cause.track && !cause.shares_lane_with(me)) write(Wait::kSet, cause, 0, channel_of(task));
  const Id stack = stack_of_coroutine(attribute(task, OPSCOPE_NAME("_coro")).get());
  write(cause.task == kClient && !cause.track ? Wait::kRequest : Wait::kResume, me, 0, channel_of(task), 0,
        stack);
  // Only the last of a `gather` wakes it. The others are the next limits.
  const Owned awaited = attribute(task, OPSCOPE_NAME("_fut_waiter"));
  if (!awaited || std::strcmp(Py_TYPE(awaited.get())->tp_name, "_GatheringFuture") != 0) return;
  const Owned children = attribute(awaited.get(), OPSCOPE_NAME("_children"));
  if (!children || !PyList_CheckExact(children.get())) return;
  for (Py_ssize_t at = 0; at < std::min(PyList_GET_SIZE(children.get()), kMostGathered); ++at)
    write(Wait::kAwait, {me.track, me.task, me.time + 1}, 0, end_of(PyList_GET_ITEM(children.get(), at)), 0,
          stack);
}

bool has_finished(PyObject* task) {
  const Owned state = attribute(task, OPSCOPE_NAME("_state"));
  return state && PyUnicode_Check(state.get()) &&
         PyUnicode_CompareWithASCIIString(state.get(), "PENDING") != 0;
}

bool is_following(int64_t now) { return wanted(kStacks) && now >= end_of_gap(); }

// `run` calls `callback`, which is a step of a task or acts on behalf of `cause`.
template <typename Run>
PyObject* run_on_its_lane(PyObject* callback, Point cause, Run run) {
  static int64_t callbacks = 0;
  const Doing outer = t_doing;
  PyObject* task = nullptr;  // not `Owned`, since a daemon thread may be unwound out of the call at exit
  if (Owned owner = owner_of(callback); is_task(owner.get())) {
    t_doing = {channel_of(task = owner.release()), false, false, {}};
    write_resumption(task, cause);
  } else {
    if (has_a_client(owner.get())) cause = {0, kClient};
    t_doing = {kClient - ++callbacks, false, true, cause};
  }
  PyObject* const result = run();
  if (const int64_t now = clock::now(); task && result && is_on() && has_room(now))
    write(has_finished(task) ? Wait::kFinish : Wait::kSuspend, here(now), 0, end_of(task));
  t_doing = outer;
  Py_XDECREF(task);
  return result;
}

PyObject* make_handle(PyObject* function, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  // Also inside a wait, as when a put wakes its getter.
  const int64_t now = clock::now();
  const bool has_cause = PyVectorcall_NARGS(flags) && is_following(now);
  if (g_causes.size() > (has_cause ? kMostCauses : 0)) g_causes.clear();
  if (has_cause) g_causes[arguments[0]] = acting(now);
  return g_run_function(function, arguments, flags, keywords);
}

PyObject* run_handle(PyObject* function, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  const auto run = [&] { return g_run_function(function, arguments, flags, keywords); };
  if (!PyVectorcall_NARGS(flags) || !is_on_at(clock::now())) return run();
  Point cause;
  if (const auto scheduled = g_causes.extract(arguments[0])) cause = scheduled.mapped();
  // The handle keeps its callback alive.
  PyObject* const callback = attribute(arguments[0], OPSCOPE_NAME("_callback")).get();
  return run_on_its_lane(callback, cause, run);
}

// What uvloop gets in place of a callback. To its messages about errors and slow callbacks, it is that one.
struct Callback {
  PyObject_HEAD PyObject* inner;
  Point cause;
};

PyObject*& inner_of(PyObject* self) { return reinterpret_cast<Callback*>(self)->inner; }

PyObject* call_callback(PyObject* self, PyObject* arguments, PyObject* keywords) {
  const auto run = [&] { return PyObject_Call(inner_of(self), arguments, keywords); };
  if (!is_on_at(clock::now())) return run();
  return run_on_its_lane(inner_of(self), reinterpret_cast<Callback*>(self)->cause, run);
}

// Null after an error.
PyTypeObject* callback_type() {
  static PyTypeObject type{};
  if (type.tp_flags & Py_TPFLAGS_READY) return &type;
  Py_SET_REFCNT(&type, 1);
  type.tp_name = "opscope.callback", type.tp_basicsize = sizeof(Callback);
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, type.tp_call = call_callback;
  type.tp_repr = [](PyObject* self) { return PyObject_Repr(inner_of(self)); };
  type.tp_getattro = [](PyObject* self, PyObject* name) { return PyObject_GetAttr(inner_of(self), name); };
  type.tp_traverse = [](PyObject* self, visitproc visit, void* with) { return visit(inner_of(self), with); };
  type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    Py_DECREF(inner_of(self));
    PyObject_GC_Del(self);
  };
  return PyType_Ready(&type) == 0 ? &type : nullptr;
}

// `bound` is uvloop's method, and whether any thread may call it. The arguments are the loop, the callback
// and those for the callback.
PyObject* schedule_callback(PyObject* bound, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) {
  PyObject* const schedule = PyTuple_GET_ITEM(bound, 0);
  const int64_t now = clock::now();
  if (count < 2 || !is_following(now)) return PyObject_Vectorcall(schedule, arguments, count, keywords);
  Callback* const callback = PyObject_GC_New(Callback, callback_type());
  if (!callback) return nullptr;
  callback->inner = Py_NewRef(arguments[1]);
  // uvloop runs timers and reads sockets unseen. What they schedule has no task, and so no cause.
  callback->cause = t_doing.task || PyTuple_GET_ITEM(bound, 1) == Py_True ? acting(now) : Point{};
  PyObject_GC_Track(callback);
  std::vector<PyObject*> passed(arguments, arguments + count + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
  passed[1] = reinterpret_cast<PyObject*>(callback);
  PyObject* const handle = PyObject_Vectorcall(schedule, passed.data(), count, keywords);
  Py_DECREF(callback);
  return handle;
}

// To its thread, a loop's run is one wait for whoever stops it.
PyObject* run_loop(PyObject* function, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  const int64_t start = clock::now();
  PyObject* const result = g_run_function(function, arguments, flags, keywords);
  if (result && PyVectorcall_NARGS(flags) && is_on())
    write_here(Wait::kAwait, start, channel_of(arguments[0]));
  return result;
}

PyObject* watch_event_loops(PyObject*, PyObject* arguments) {
  PyObject *task_types, *make, *run, *run_forever;
  if (!PyArg_ParseTuple(arguments, "O!OOO", &PyTuple_Type, &task_types, &make, &run, &run_forever))
    return nullptr;
  Py_XSETREF(g_task_types, Py_NewRef(task_types));
  g_causes.clear();
  const bool is_watched = divert_every_call(make, make_handle) && divert_every_call(run, run_handle) &&
                          divert_every_call(run_forever, run_loop);
  return is_watched ? Py_NewRef(Py_None) : nullptr;
}

PyObject* following_callbacks(PyObject*, PyObject* arguments) {
  static PyMethodDef definition = {"call_soon", as_method(schedule_callback), METH_FASTCALL | METH_KEYWORDS,
                                   nullptr};
  if (PyTuple_GET_SIZE(arguments) != 2) return PyErr_Format(PyExc_TypeError, "expected a method and a bool");
  if (!g_task_types) return PyErr_Format(PyExc_RuntimeError, "asyncio is not watched");
  const Owned function(callback_type() ? PyCFunction_New(&definition, arguments) : nullptr);
  return function ? PyInstanceMethod_New(function.get()) : nullptr;
}

}  // namespace

PyMethodDef kTaskMethods[] = {
    {"watch_event_loops", watch_event_loops, METH_VARARGS, nullptr},
    {"following_callbacks", following_callbacks, METH_VARARGS, nullptr},
    {},
};

}  // namespace opscope::python
