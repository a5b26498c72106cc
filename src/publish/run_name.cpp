#include "publish/run_name.h"

#include <unistd.h>

#include <array>
#include <fstream>
#include <random>
#include <sstream>

#include "base/file.h"
#include "base/text.h"
#include "containers/bytes.h"

namespace reloom {
namespace {

// Names the set of processes whose ids mean the same as ours.
std::string machine_prefix() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  const std::string pids = fs::read_symlink("/proc/self/ns/pid", ignored);
  return fmt::format("{:08x}-", crc32_of(fmt::format("{}{}{}", host.data(), pids, ::geteuid())));
}

// With its id, this tells a process from any later one. Empty if it has ended.
std::string start_time(std::string_view process) {
  constexpr int kFieldsAfterState = 19;
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  if (!(fields >> field) || field == "Z" || field == "X") return "";
  for (int i = 0; i < kFieldsAfterState; ++i) fields >> field;
  return field;
}

}  // namespace

std::string new_run_name() {
  const std::string process = std::to_string(::getpid());
  return fmt::format("{}{}-{}-{:08x}", machine_prefix(), process, start_time(process),
                     std::random_device()());
}

RunState state_of_run(std::string_view name) {
  const std::string prefix = machine_prefix();
  if (!name.starts_with(prefix)) return RunState::kUnknown;
  name = name.substr(prefix.size(), name.rfind('-') - prefix.size());
  const size_t dash = name.find('-');
  const std::string_view started = name.substr(dash + 1);
  if (!parse_count(name.substr(0, dash)) || started.empty()) return RunState::kUnknown;
  return start_time(name.substr(0, dash)) == started ? RunState::kAlive : RunState::kGone;
}

}  // namespace reloom
