#include "core/survey.h"

#include <dirent.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string_view>

#include "core/files.h"
#include "core/quota.h"

namespace opscope {
namespace {

constexpr std::string_view kProcessFiles[] = {"process.json", "state.json", "notes.jsonl",
                                              "definitions",  "tensors",    "control",
                                              "peak",         "running",    "definitions.ring"};

std::vector<std::string> sorted_names(const std::string& folder) {
  std::vector<std::string> names;
  if (DIR* listing = opendir(folder.c_str())) {
    while (const dirent* entry = readdir(listing)) names.push_back(entry->d_name);
    closedir(listing);
  }
  std::sort(names.begin(), names.end());
  return names;
}

bool is_numbered(std::string_view name, std::string_view ending) {
  const size_t digits = name.find_first_not_of("0123456789");
  return digits != 0 && digits != name.npos && name.substr(digits) == ending;
}

uint64_t in_whole_blocks(uint64_t size) { return (size + Quota::kBlock - 1) / Quota::kBlock * Quota::kBlock; }

// A process's folder is called HOST-PID-RANDOM.
bool is_gone_from_this_host(const std::string& name) {
  utsname system;
  uname(&system);
  const std::string host = std::string(system.nodename) + "-";
  const size_t last_dash = name.rfind('-');
  if (name.compare(0, host.size(), host) != 0 || name.find('-', host.size()) != last_dash) return false;
  const int pid = std::atoi(name.c_str() + host.size());
  return pid > 0 && kill(pid, 0) != 0 && errno == ESRCH;
}

}  // namespace

Survey::Survey(std::string capture) : capture_(std::move(capture)) {
  size_ = 3 * Quota::kBlock;  // the folder, capture.json and moved.opscope
  struct stat counter;
  if (stat((capture_ + "/usage.opscope").c_str(), &counter) == 0) size_ += in_whole_blocks(counter.st_size);
  for (const std::string& name : sorted_names(capture_)) {
    if (name[0] != '.') add_process(name);
  }
}

void Survey::add_process(const std::string& name) {
  Process process;
  process.folder = capture_ + "/" + name;
  const std::string state = read_file_start(process.folder + "/state.json", 64);
  if (state.rfind(R"({"state": ")", 0) != 0) return;
  process.has_ended = state.find(R"("closed")") != state.npos || is_gone_from_this_host(name);
  process.others_size = Quota::kBlock;
  size_ += Quota::kBlock;
  for (const std::string& file_name : sorted_names(process.folder)) {
    const Series series = is_numbered(file_name, ".events")   ? kLight
                          : is_numbered(file_name, ".detail") ? kDetail
                          : is_numbered(file_name, ".trace")  ? kEngineTraces
                                                              : kSeries;
    const bool is_segment = series != kSeries;
    const bool is_ours = is_segment || is_numbered(file_name, ".ring") ||
                         std::count(std::begin(kProcessFiles), std::end(kProcessFiles), file_name);
    struct stat status;
    const std::string path = process.folder + "/" + file_name;
    if (!is_ours || lstat(path.c_str(), &status) != 0 || (is_segment && status.st_size == 0)) continue;
    const File file{path, in_whole_blocks(status.st_size),
                    status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
    size_ += file.size;
    process.changed = std::max(process.changed, file.changed);
    if (is_segment) {
      process.series[series].push_back(file);
    } else {
      process.others.push_back(file);
      process.others_size += file.size;
    }
  }
  processes_.push_back(std::move(process));
}

uint64_t Survey::Process::least_size() const {
  uint64_t size = others_size;
  for (const auto& files : series) size += files.empty() ? 0 : files.back().size;
  return size;
}

uint64_t Survey::size_without_segments() const {
  uint64_t size = 0;
  for (const Process& process : processes_) size += process.others_size;
  return size;
}

uint64_t Survey::running_processes() const {
  return std::count_if(processes_.begin(), processes_.end(), [](auto& each) { return !each.has_ended; });
}

uint64_t Survey::open_segments_outside(const std::string& process_folder) const {
  uint64_t size = 0;
  for (const Process& process : processes_) {
    if (!process.has_ended && process.folder != process_folder) {
      size += process.least_size() - process.others_size;
    }
  }
  return size;
}

void Survey::delete_oldest_segments(uint64_t target_size) {
  uint64_t detail_size = 0;
  for (const Process& process : processes_) {
    for (const Series series : {kDetail, kEngineTraces}) {
      for (const File& file : process.series[series]) detail_size += file.size;
    }
  }
  while (size_ > target_size) {
    bool of_detail = detail_size > target_size / 16;
    std::deque<File>* oldest = series_with_oldest(of_detail);
    if (!oldest) oldest = series_with_oldest(of_detail = !of_detail);
    if (!oldest) return;
    if (of_detail) detail_size -= oldest->front().size;
    remove(oldest->front());
    oldest->pop_front();
  }
}

std::deque<Survey::File>* Survey::series_with_oldest(bool of_detail) {
  std::deque<File>* oldest = nullptr;
  for (Process& process : processes_) {
    for (const Series series : {kLight, kDetail, kEngineTraces}) {
      std::deque<File>& files = process.series[series];
      if ((series != kLight) != of_detail || files.size() < 2) continue;
      if (!oldest || files.front().changed < oldest->front().changed) oldest = &files;
    }
  }
  return oldest;
}

void Survey::delete_ended_processes(uint64_t room, size_t fewest_kept) {
  // Those that still run, then the others from the newest to the oldest.
  std::sort(processes_.begin(), processes_.end(), [](const Process& a, const Process& b) {
    return std::pair(a.has_ended, -a.changed) < std::pair(b.has_ended, -b.changed);
  });
  uint64_t size = 0;
  size_t ended = 0;
  for (const Process& process : processes_) {
    if (process.has_ended) ++ended, size += process.least_size();
  }
  for (; size > room && ended > fewest_kept; --ended) {
    const Process& oldest = processes_.back();
    // Said first, so that a reader never takes what is left for the whole run.
    append_to_file(capture_ + "/evicted.opscope", "");
    unlink((oldest.folder + "/process.json").c_str());
    for (const auto& series : oldest.series) {
      for (const File& file : series) remove(file);
    }
    for (const File& file : oldest.others) remove(file);
    rmdir(oldest.folder.c_str());
    size_ -= Quota::kBlock;
    size -= oldest.least_size();
    processes_.pop_back();
  }
}

void Survey::remove(const File& file) {
  unlink(file.path.c_str());
  size_ -= file.size;
}

}  // namespace opscope
