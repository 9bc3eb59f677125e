// A forgiving reader of JSON text. It gives views into its input, with escapes left as they were written.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace opscope::importer {

using Text = std::string_view;

enum class Status { kOk, kNeedMore, kMalformed, kTooDeep };

// Several writers put names into their files without escaping them. Then only what follows a quote tells
// whether it ends the string.
enum class Quoting { kEscaped, kUnescaped };

inline bool is_space(char c) { return static_cast<unsigned char>(c) <= ' '; }

class Cursor {
 public:
  Cursor(Text text, Quoting quoting, int max_depth)
      : at_(text.data()), end_(at_ + text.size()), quoting_(quoting), max_depth_(max_depth) {}

  const char* position() const { return at_; }

  // Moves to the next thing that is not white space. False at the end of the input.
  bool advance() {
    while (at_ < end_ && is_space(*at_)) ++at_;
    return at_ < end_;
  }

  char peek() const { return *at_; }

  // At a quote: what lies between it and the closing one.
  Status string(Text& out) {
    const char* first = ++at_;
    while (const auto* quote = static_cast<const char*>(std::memchr(at_, '"', end_ - at_))) {
      at_ = quote + 1;
      if (quoting_ == Quoting::kEscaped ? !is_escaped(first, quote) : ends_value()) {
        out = Text(first, quote - first);
        return Status::kOk;
      }
    }
    return Status::kNeedMore;
  }

  // Any value, as written. A missing one (`"key": ,`) is empty.
  Status value(Text& out, int depth) {
    const char* first = at_;
    Status status = Status::kOk;
    Text inner;
    if (*at_ == '"') {
      status = string(inner);
    } else if (*at_ == '{') {
      status = members(depth, [&](Text) { return value(inner, depth + 1); });
    } else if (*at_ == '[') {
      status = elements(depth);
    } else {
      while (at_ < end_ && !ends_scalar(*at_)) ++at_;
      if (at_ == end_) status = Status::kNeedMore;
    }
    out = Text(first, at_ - first);
    return status;
  }

  // At a brace: calls `read(key)` at each member's value, which it must consume.
  template <class Read>
  Status members(int depth, Read read) {
    if (depth > max_depth_) return Status::kTooDeep;
    for (++at_; advance();) {
      if (*at_ == '}') return ++at_, Status::kOk;
      if (*at_ == ',') {
        ++at_;
        continue;
      }
      Text key;
      if (*at_ != '"') return Status::kMalformed;
      if (Status status = string(key); status != Status::kOk) return status;
      if (!advance()) break;
      if (*at_++ != ':') return Status::kMalformed;
      if (!advance()) break;
      if (Status status = read(key); status != Status::kOk) return status;
    }
    return Status::kNeedMore;
  }

 private:
  static bool ends_scalar(char c) {
    return is_space(c) || c == ',' || c == '}' || c == ']' || c == '"' || c == '{' || c == '[';
  }

  static bool is_escaped(const char* first, const char* quote) {
    const char* run = quote;
    while (run > first && run[-1] == '\\') --run;
    return (quote - run) % 2;
  }

  bool ends_value() const {
    Cursor rest = *this;
    if (!rest.advance()) return false;
    if (rest.peek() != ',') return rest.peek() == ':' || rest.peek() == '}' || rest.peek() == ']';
    ++rest.at_;
    return rest.advance() && rest.peek() == '"';
  }

  Status elements(int depth) {
    if (depth > max_depth_) return Status::kTooDeep;
    for (++at_; advance();) {
      if (*at_ == ']') return ++at_, Status::kOk;
      if (*at_ == '}') return Status::kMalformed;
      Text element;
      if (*at_ == ',') {
        ++at_;
      } else if (Status status = value(element, depth + 1); status != Status::kOk) {
        return status;
      }
    }
    return Status::kNeedMore;
  }

  const char* at_;
  const char* end_;
  Quoting quoting_;
  int max_depth_;
};

inline Text unquoted(Text value) {
  return value.size() >= 2 && value.front() == '"' ? value.substr(1, value.size() - 2) : value;
}

// A decimal number times 10^`shift`, rounded to an integer. It never passes through a double, which cannot
// hold the nanoseconds of an epoch time. Empty if it is no number, or has more than about 30 digits.
inline std::optional<__int128> scaled_integer(Text text, int shift) {
  constexpr __int128 kLargest = static_cast<__int128>(1) << 100;
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  size_t at = 0;
  auto take_sign = [&] {
    return at < text.size() && (text[at] == '-' || text[at] == '+') && text[at++] == '-';
  };
  const bool negative = take_sign();
  __int128 digits = 0;
  bool any = false, fraction = false;
  for (; at < text.size(); ++at) {
    if (text[at] == '.' && !fraction) {
      fraction = true;
    } else if (text[at] < '0' || text[at] > '9') {
      break;
    } else if (any = true; digits < kLargest) {
      digits = digits * 10 + (text[at] - '0');
      shift -= fraction;
    } else {
      shift += !fraction;
    }
  }
  if (at < text.size() && (text[at] == 'e' || text[at] == 'E')) {
    ++at;
    const bool down = take_sign();
    int exponent = 0;
    for (; at < text.size() && text[at] >= '0' && text[at] <= '9' && exponent < 1000; ++at) {
      exponent = exponent * 10 + (text[at] - '0');
    }
    shift += down ? -exponent : exponent;
  }
  if (!any || at != text.size()) return std::nullopt;
  for (; shift > 0 && digits; --shift) {
    if (digits >= kLargest) return std::nullopt;
    digits *= 10;
  }
  for (; shift < 0 && digits; ++shift) digits = (digits + (shift == -1 ? 5 : 0)) / 10;
  return negative ? -digits : digits;
}

}  // namespace opscope::importer
