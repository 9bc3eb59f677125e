// Moves events from the threads' rings into every open sink. Nothing here is on a hot path.
//
// A lock guards what threads share, and is never held during I/O. The sinks belong to the `Writer`.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/definitions.h"
#include "core/sink.h"
#include "core/thread_log.h"

namespace opscope::recorder {

// Numbers a definition. No event that refers to it reaches a file before it does.
Id define(const Definition& definition);
Id define_name(SpanKind kind, std::string_view category, std::string_view name);
Id define_thread(int thread_id);
// Python's name for the calling thread. In a light step it is written only once the thread gets a track,
// since a program may start millions that record nothing.
void name_thread(std::string_view name);
std::string encoded_definition(Id id);  // empty if there is none
std::string name_of(Id name);
size_t definitions_at_fork();  // how many this process got from its parent

// One thread at a time may open, close, or stop and start the drain. An impatient call does not wait for a
// slow disk.
int open(SinkOptions options, bool is_patient = true);  // a handle to a paused sink
void close(int sink);
bool stop_draining(bool is_patient = true);  // false if the thread is still there
void start_draining();
// Saves what is only in memory, for a process that is about to end without closing its sinks.
void save_before_exit();

// Has `use` run after all events so far have reached the sink, and waits until all of that is on disk.
void with_sink(int sink, const std::function<void(Sink&)>& use);

// These also run after all events so far, but wait only while the disk is quick, so the program's threads may
// call them.
void post_to_sink(int sink, std::function<void(Sink&)> use);
void set_features(int sink, uint16_t features);
int write_file(std::function<int()> write);  // gives its errno, or 0 if it is still to come
// Adds `size` bytes to a mapped file in the first sink's folder. If that is not done in time this gives
// nothing, and `late` gets the mapping on another thread. A mapping that must stay in memory is private.
std::optional<Mapping> map_file(std::string name, size_t size, std::function<void(Mapping)> late);

void for_each_thread(const std::function<void(ThreadLog&)>& use);
void note_overflow();
// Writes each into the sinks that wanted it at its moment. Of a light step, only collectives are kept.
void write_late(const std::vector<LateEvent>& events);

// Switches between detailed and light steps.
void set_detail(bool on);
void set_sparing(bool on);  // whether every recording allows light steps
bool has_light_steps();     // so far in this recording
// Has threads keep their layer and operator even in a pause or a light step.
void follow_layers(bool on);
uint64_t detail_events();  // how many there have been so far

extern std::atomic<int64_t> g_open_since;

// Since when there has been a sink, paused or not; 0 while there is none.
inline int64_t open_since() { return g_open_since.load(std::memory_order_relaxed); }

// When any sink last paused. An interval that began after this, while none records, is of use to none.
int64_t last_pause();

}  // namespace opscope::recorder
