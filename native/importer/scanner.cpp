#include "scanner.h"

#include <algorithm>

namespace opscope::importer {
namespace {

// So many things that are no events, before the first that is one, show that the file is no trace.
constexpr size_t kMostStrangers = 100;
// What one more member of the header costs beside its text.
constexpr size_t kMemberOverhead = 1024;

bool skip_separators(Text& rest) {
  while (!rest.empty() && (is_space(rest[0]) || rest[0] == ',')) rest.remove_prefix(1);
  return !rest.empty();
}

void move_to(Text& rest, const char* position) { rest.remove_prefix(position - rest.data()); }

}  // namespace

Refusal Scanner::feed(Text bytes, bool last) {
  last_ = last;
  pending_.append(bytes);
  Text rest = pending_;
  const size_t events_before = events_;
  for (bool going = refusal_ == Refusal::kNone; going;) {
    switch (place_) {
      case Place::kOutside:
        going = outside(rest);
        break;
      case Place::kDocument:
        going = document(rest);
        break;
      case Place::kHeaderValue:
        going = header_value(rest);
        break;
      case Place::kEvents:
        going = events(rest);
        break;
      case Place::kDamage:
        going = damage(rest);
        break;
    }
    if (!is_trace() && strangers_ + damaged > kMostStrangers) going = refuse(Refusal::kNoTrace);
  }
  pending_.erase(0, pending_.size() - rest.size());
  if (refusal_ != Refusal::kNone) return refusal_;

  bytes_without_event_ = events_ == events_before ? bytes_without_event_ + bytes.size() : 0;
  const bool among_events = place_ == Place::kEvents || place_ == Place::kDamage;
  if (pending_.size() > limits_.event_bytes ||
      (among_events && bytes_without_event_ > limits_.header_bytes)) {
    refusal_ = Refusal::kEventTooLarge;
  } else if (!is_trace() && (last || bytes_without_event_ > limits_.header_bytes)) {
    refusal_ = Refusal::kNoTrace;
  } else if (reader.labels.all().size() + reader.threads.all().size() > limits_.names ||
             reader.labels.bytes() + reader.threads.bytes() > limits_.name_bytes) {
    refusal_ = Refusal::kTooManyNames;
  }
  return refusal_;
}

Ending Scanner::ending() const {
  if (!pending_.empty() || in_document_ || place_ == Place::kDamage) return Ending::kCut;
  return place_ == Place::kEvents ? Ending::kOpenArray : Ending::kClosed;
}

Status Scanner::read_event(Text& rest) {
  Cursor cursor(rest, Quoting::kEscaped, limits_.depth);
  Status status = reader.read(cursor);
  if (status == Status::kMalformed || (status == Status::kNeedMore && last_)) {
    cursor = Cursor(rest, Quoting::kUnescaped, limits_.depth);
    status = reader.read(cursor);
  }
  if (status == Status::kOk) move_to(rest, cursor.position());
  return status;
}

// Besides a document or an array, files hold an event a line, and events appended after the closing brace.
bool Scanner::outside(Text& rest) {
  if (!skip_separators(rest)) return false;
  if (rest[0] == '{') {
    Text after = rest;
    const Status status = read_event(after);
    if (status == Status::kOk && reader.has_phase()) {
      reader.keep();
      ++events_;
      rest = after;
      return true;
    }
    if (status == Status::kNeedMore && !last_ && rest.size() < limits_.event_bytes / 2) return false;
    in_document_ = true;
    ++strangers_;
    place_ = Place::kDocument;
  } else if (rest[0] == '[') {
    place_ = Place::kEvents;
  } else if (!is_trace()) {
    return refuse(Refusal::kNoTrace);
  } else if (rest[0] != ']' && rest[0] != '}') {
    ++damaged;
    place_ = Place::kDamage;
  }
  rest.remove_prefix(1);
  return true;
}

bool Scanner::document(Text& rest) {
  if (!skip_separators(rest)) return false;
  if (rest[0] == '}') {
    rest.remove_prefix(1);
    in_document_ = false;
    place_ = Place::kOutside;
    return true;
  }
  Cursor cursor(rest, Quoting::kEscaped, limits_.depth);
  Text key;
  if (rest[0] == '"' && (cursor.string(key) != Status::kOk || !cursor.advance())) return false;
  if (rest[0] != '"' || cursor.peek() != ':') {
    // A header with unescaped quotes in it: look for the next key.
    ++strangers_;
    rest.remove_prefix(std::min(rest.find_first_of("\"}", 1), rest.size()));
    return true;
  }
  Text value = rest.substr(cursor.position() + 1 - rest.data());
  while (!value.empty() && is_space(value[0])) value.remove_prefix(1);
  if (value.empty()) return false;
  if (key == "traceEvents" && value[0] == '[') {
    saw_events_key_ = true;
    place_ = Place::kEvents;
    value.remove_prefix(1);
  } else {
    member_ = {};
    member_.key = key;
    place_ = Place::kHeaderValue;
  }
  rest = value;
  return true;
}

bool Scanner::header_value(Text& rest) {
  size_t at = 0;
  for (; at < rest.size(); ++at) {
    const char c = rest[at];
    if (member_.in_string) {
      member_.in_string = member_.escaped || c != '"';
      member_.escaped = !member_.escaped && c == '\\';
    } else if (c == '"') {
      member_.in_string = true;
    } else if (c == '{' || c == '[') {
      if (++member_.depth > static_cast<size_t>(limits_.depth)) return refuse(Refusal::kTooDeep);
    } else if (c == ',' || c == '}' || c == ']') {
      if (member_.depth == 0) break;
      member_.depth -= c != ',';
    }
  }
  member_.too_large |= member_.text.size() + at > limits_.event_bytes;
  if (!member_.too_large) member_.text.append(rest.substr(0, at));
  rest.remove_prefix(at);
  if (rest.empty()) return false;
  const size_t cost = member_.key.size() + member_.text.size() + kMemberOverhead;
  if (!member_.too_large && header_bytes_ + cost <= limits_.header_bytes) {
    header_bytes_ += cost;
    header.emplace_back(std::move(member_.key), std::move(member_.text));
  }
  place_ = Place::kDocument;
  return true;
}

bool Scanner::events(Text& rest) {
  if (!skip_separators(rest)) return false;
  if (rest[0] == ']') {
    rest.remove_prefix(1);
    place_ = in_document_ ? Place::kDocument : Place::kOutside;
    return true;
  }
  const Status status = rest[0] == '{' ? read_event(rest) : Status::kMalformed;
  if (status == Status::kNeedMore) return false;
  if (status == Status::kTooDeep) return refuse(Refusal::kTooDeep);
  if (status == Status::kMalformed) {
    if (!is_trace() && rest[0] != '{') return refuse(Refusal::kNoTrace);
    rest.remove_prefix(1);
    ++damaged;
    place_ = Place::kDamage;
  } else if (reader.has_phase()) {
    reader.keep();
    ++events_;
  } else {
    ++strangers_;
  }
  return true;
}

// Goes on at the next object that reads as an event.
bool Scanner::damage(Text& rest) {
  rest.remove_prefix(std::min(rest.find('{'), rest.size()));
  if (rest.empty()) return false;
  Cursor cursor(rest, Quoting::kEscaped, limits_.depth);
  const Status status = reader.read(cursor);
  if (status == Status::kTooDeep) return refuse(Refusal::kTooDeep);
  if (status == Status::kNeedMore) return false;
  if (status == Status::kOk && reader.has_phase()) {
    place_ = Place::kEvents;
  } else if (status == Status::kOk) {
    move_to(rest, cursor.position());
  } else {
    rest.remove_prefix(1);
  }
  return true;
}

}  // namespace opscope::importer
