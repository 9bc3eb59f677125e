// One recorded event, as it lies in a thread's ring. docs/format.md gives each table's fields.
#pragma once

#include <cstdint>

namespace opscope {

using Id = uint32_t;  // of a definition; 0 is none

enum Table : uint8_t {
  kSpans = 1,
  kLayerCalls,
  kPhases,
  kCalls,
  kSamples,
  kAllocations,
  kHeap,
  kCounters,
  kMarks,
  kTotals,
  kDeviceSums,
  kDeviceWaits,
  kDeviceWatch,
  kWaits,
  kRequests,
  kTableEnd,
};

// What a sink may ask for. Mirrors `Feature` in formats/capture.py.
enum Feature : uint16_t {
  kOperators = 1 << 0,
  kGraphOperators = 1 << 1,
  kUserSpans = 1 << 2,
  kLayers = 1 << 3,
  kMemory = 1 << 4,
  kSteps = 1 << 5,
  kStacks = 1 << 6,
  kPythonCalls = 1 << 7,
  kPythonHeap = 1 << 8,
  kShapes = 1 << 9,
  kMeter = 1 << 11,
  kCollectives = 1 << 12,  // never set alone: it marks an event that thinning must keep
};

// What a light step leaves out. Memory stays on, but writes no event for each tensor.
constexpr uint16_t kDetailFeatures = kOperators | kGraphOperators | kLayers | kShapes;

// These mirror kinds.py.
enum class SpanKind {
  kOperator = 1,
  kGraphOperator,
  kRange,
  kUser,
  kApi,
  kKernel,
  kCopy,
  kCollective = 9,
  kCollectiveKernel
};
enum class LayerCall { kForward, kBackward, kForwardPiece, kRecompute };
enum class Phase : uint8_t {
  kNone,
  kData,
  kForward,
  kBackward,
  kOptimizer,
  kCompile,
  kStep,
  kGc,
  kOpscope,
  kCheckpoint,
  kRecompute
};
enum class SampleState { kPython, kOperator, kNative, kWaiting };
enum class Sleep { kUnknown, kLock, kOther, kClient, kInterpreter };
enum class Cpu { kUnknown, kHad, kInLine };
enum class Wait {
  kPut = 1,
  kGet,
  kSet,
  kAwait,
  kSend,
  kReceive,
  kPair,
  kHold,
  kAcquire,
  kTimeout,
  kBegin,
  kSuspend,
  kResume,
  kRequest,
  kFinish,
  kGap
};
enum class DeviceWatch { kKnown, kStalled, kCoarse };
enum class Origin { kUser, kLibrary, kOpscope };

constexpr int kFields = 6;

// Tables up to kCalls begin with the same three fields, so that totals and clipping treat them alike.
enum IntervalField { kDuration, kNested, kSubject, kSubjectKind };

struct Event {
  uint8_t table;
  uint8_t unused;
  uint16_t feature;  // a sink takes the event if it wants any of these
  Id track;
  int64_t start;
  int64_t field[kFields];
};
static_assert(sizeof(Event) == 64, "an event fills one cache line");

// An event that is known only some time after the moment that decides whether it is wanted, as a kernel is
// known long after its launch.
struct LateEvent {
  Event event;
  int64_t moment;
};

// Whether it goes to the files that are deleted first. Mirrored in reading/capture/snapshot.py.
inline bool is_detail(const Event& event) {
  return event.table <= kAllocations && !(event.feature & (kUserSpans | kSteps | kStacks));
}

}  // namespace opscope
