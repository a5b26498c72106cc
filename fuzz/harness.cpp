#include "harness.h"

#include <cstdint>
#include <cstdlib>

namespace reloom::fuzz {

const fs::path& scratch() {
  static const fs::path folder = [] {
    std::string name = fs::temp_directory_path() / "reloom-fuzz-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) fail_system("create", name);
    return name;
  }();
  static const int cleaned_at_exit = std::atexit([] { fs::remove_all(folder); });
  if (cleaned_at_exit != 0) std::abort();
  return folder;
}

fs::path put_file(const fs::path& path, const std::string& content) {
  remove_file(path);
  write_file(path, content, false);
  return path;
}

}  // namespace reloom::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  reloom::fuzz::run(std::string(reinterpret_cast<const char*>(data), size));
  return 0;
}
