#include "python/sleeps.h"

#include <dirent.h>
#include <dlfcn.h>
#include <link.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <cinttypes>

#include "core/clock.h"
#include "core/files.h"

namespace opscope::python {
namespace {

constexpr size_t kMostAwaitedFiles = 16;
constexpr int kMostSearchedFiles = 1024;
constexpr int64_t kRestAfterSearch = 100;  // times its length
constexpr size_t kMostSearchedFor = 256;

// Empty if the kernel keeps it from us.
std::string read_of_thread(int thread_id, const char* name, size_t size) {
  return read_file_start("/proc/self/task/" + std::to_string(thread_id) + name, size);
}

// Nothing if it is no socket.
std::optional<bool> is_listening(int file) {
  int value = 0;
  socklen_t size = sizeof value;
  if (getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &value, &size) != 0) return std::nullopt;
  return value != 0;
}

// The port or the path, which an accepted socket shares with its listener. Empty if it has none.
std::string local_name(int file) {
  union {
    sockaddr any;
    sockaddr_in internet;  // both versions have the port in the same place
    sockaddr_un local;
  } address{};
  socklen_t size = sizeof address;
  if (getsockname(file, &address.any, &size) != 0) return "";
  if (address.any.sa_family == AF_INET || address.any.sa_family == AF_INET6)
    return std::to_string(address.internet.sin_port);
  if (address.any.sa_family != AF_UNIX) return "";
  return {address.local.sun_path,
          std::min<size_t>(size, sizeof address.local) - offsetof(sockaddr_un, sun_path)};
}

// Those that a system call with these first two arguments waits to read.
std::vector<int> awaited_files(long call, uintptr_t first, uintptr_t second, CheckedMemory& memory) {
  std::vector<int> files;
  memory.refresh();
  switch (call) {
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_accept:
    case SYS_accept4:
      return {int(first)};
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll:
      for (size_t at = 0; at < std::min<size_t>(second, kMostAwaitedFiles); ++at) {
        const pollfd polled = memory.get(reinterpret_cast<const pollfd*>(first) + at);
        if (polled.events & POLLIN) files.push_back(polled.fd);
      }
      break;
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6: {
      const fd_set selected = second ? memory.get(reinterpret_cast<const fd_set*>(second)) : fd_set{};
      for (int file = 0; file < std::min(int(first), FD_SETSIZE) && files.size() < kMostAwaitedFiles;
           ++file) {
        if (FD_ISSET(file, &selected)) files.push_back(file);
      }
      break;
    }
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait: {
      const std::string info = read_file_start("/proc/self/fdinfo/" + std::to_string(int(first)), 2048);
      for (size_t at = 0; (at = info.find("tfd:", at)) != info.npos && files.size() < kMostAwaitedFiles;)
        files.push_back(std::atoi(info.c_str() + (at += 4)));
    }
  }
  return files;
}

}  // namespace

Sleeps::Sleeps() {
#ifdef __GLIBC__
  Dl_info place;
  void* symbol = nullptr;
  void* const runtime = dlsym(RTLD_DEFAULT, "_PyRuntime");
  if (runtime && dladdr1(runtime, &place, &symbol, RTLD_DL_SYMENT) && symbol)
    runtime_ = reinterpret_cast<uintptr_t>(runtime), runtime_size_ = static_cast<ElfW(Sym)*>(symbol)->st_size;
#endif
}

Sleeps::Standing Sleeps::of(int thread_id, CheckedMemory& memory) {
  const std::string text = read_of_thread(thread_id, "/syscall", 64);
  if (text.empty()) {
    const std::string stat = read_of_thread(thread_id, "/stat", 64);
    const size_t name_end = stat.rfind(')');
    if (name_end == stat.npos) return {};
    if (stat.substr(name_end, 3) == ") R") return {true, std::nullopt};
    return {false, Sleep::kUnknown};
  }
  if (text[0] == 'r' || text[0] == '-')
    return {text[0] == 'r', std::nullopt};  // "running", or in a page fault
  long call = -1;
  uintptr_t first = 0, second = 0;
  std::sscanf(text.c_str(), "%ld %" SCNxPTR " %" SCNxPTR, &call, &first, &second);
  if (call == SYS_futex)
    return {false, first - runtime_ < runtime_size_ ? Sleep::kInterpreter : Sleep::kLock};
  const std::vector<int> files = awaited_files(call, first, second, memory);
  const bool is_idle = std::any_of(files.begin(), files.end(), [&](int file) { return serves(file); });
  return {false, is_idle ? Sleep::kClient : Sleep::kOther};
}

bool Sleeps::serves(int file) {
  const std::optional<bool> listens = is_listening(file);
  if (!listens || *listens) return listens.has_value();
  const std::string name = local_name(file);
  const auto is_known = [&] { return std::count(listeners_.begin(), listeners_.end(), name) > 0; };
  if (name.empty()) return false;
  // A listener is older than the sockets that it accepts, so one search for each name is enough.
  if (const int64_t now = clock::now(); !is_known() && now >= next_search_ && !searched_for_.count(name)) {
    if (searched_for_.size() == kMostSearchedFor) searched_for_.clear();
    searched_for_.insert(name);
    find_listeners();
    next_search_ = now + kRestAfterSearch * (clock::now() - now);
  }
  return is_known();
}

void Sleeps::find_listeners() {
  DIR* const folder = opendir("/proc/self/fd");
  if (!folder) return;
  listeners_.clear();
  const dirent* entry;
  for (int count = 0; count < kMostSearchedFiles && (entry = readdir(folder)); ++count) {
    if (const int file = std::atoi(entry->d_name); is_listening(file).value_or(false))
      listeners_.push_back(local_name(file));
  }
  closedir(folder);
}

}  // namespace opscope::python
