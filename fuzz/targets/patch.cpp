// A patch, with its checksums made right, put on real checkpoints. Each that takes it is read.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "containers/bytes.h"
#include "harness.h"
#include "open/open.h"
#include "patches/catalog.h"
#include "patches/patching.h"
#include "save/tensor_reader.h"

namespace reloom::fuzz {
namespace {

constexpr size_t kHeaderSize = 60;
constexpr size_t kEntrySize = 32;

std::vector<Checkpoint> open_bases() {
  const char* folder = std::getenv("RELOOM_PATCH_BASES");  // NOLINT(concurrency-mt-unsafe)
  if (folder == nullptr) fail("run this with fuzz/run.py");
  std::vector<Checkpoint> bases;
  for (const std::string& name : list_folder(folder)) {
    bases.push_back(open_checkpoint(fs::path(folder) / name, {}));
  }
  return bases;
}

// Or hardly any input would get past the header.
void seal(std::string& file) {
  const auto part = [&](std::uint64_t at, std::uint64_t size) {
    ByteReader reader(file, "the input");
    reader.take(at);
    return reader.take(size);
  };
  const auto put = [&](size_t at, auto value) { std::memcpy(&file[at], &value, sizeof value); };
  const std::string_view catalog = part(kHeaderSize, little_endian(part(12, 4)));
  const size_t table = kHeaderSize + catalog.size();
  const auto table_size =
      static_cast<size_t>(checked_mul(Catalog::parse(catalog).first_pages().back(), kEntrySize));
  for (size_t at = table; at < table + table_size; at += kEntrySize) {
    const std::string_view entry = part(at, kEntrySize);
    put(at + 28,
        crc32_of(part(little_endian(entry.substr(16, 8)), little_endian(entry.substr(24, 4)))));
  }
  put(16, std::uint64_t{file.size()});
  put(48, crc32_of(catalog));
  put(52, crc32_of(part(table, table_size)));
  put(56, crc32_of(part(0, 56)));
}

}  // namespace

void run(const std::string& input) {
  static const std::vector<Checkpoint> bases = open_bases();
  std::string sealed = input;
  tolerate([&] { seal(sealed); });
  const fs::path file = put_file(scratch() / "patch", sealed);
  for (Checkpoint checkpoint : bases) {
    tolerate([&] {
      apply_patches({&file, 1}, checkpoint);
      TensorReader reader(checkpoint, {.layout = "hf"});
      Runner runner({.threads = 1});
      for (size_t index = 0; index < reader.size(); ++index) reader.read(index, runner);
    });
  }
}

}  // namespace reloom::fuzz
