// The pickle of one of DeepSpeed's files, put among the real ones of its step. If that opens, the
// weights are read. The first byte chooses the file.
#include <cstdlib>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "containers/zip_reader.h"
#include "containers/zip_writer.h"
#include "harness.h"
#include "open/deepspeed_save.h"

namespace reloom::fuzz {
namespace {

// fuzz/run.py unpacks them, and numbers them likewise.
std::vector<fs::path> copy_saves() {
  const char* saves = std::getenv("RELOOM_DEEPSPEED_STEPS");  // NOLINT(concurrency-mt-unsafe)
  if (saves == nullptr) fail("run this target with fuzz/run.py");
  const fs::path root = scratch() / "steps";
  fs::copy(saves, root, fs::copy_options::recursive);
  std::vector<fs::path> files;
  for (const std::string& step : list_folder(root)) {
    for (const std::string& name : list_folder(root / step)) files.push_back(root / step / name);
  }
  return files;
}

std::string with_pickle(const std::string& archive, std::string_view pickle) {
  const BlobPtr blob = string_blob("archive", archive);
  const zip::Reader reader(*blob, 0, blob->size());
  const std::string folder{reader.first_name().substr(0, reader.first_name().find('/'))};
  std::vector<std::pair<std::string, std::string>> storages;
  for (std::string name;
       reader.contains(name = fmt::format("{}/data/{}", folder, storages.size()));) {
    storages.emplace_back(name, reader.read(name, blob->size()));
  }
  std::vector<zip::SmallMember> members;
  members.reserve(storages.size());
  for (const auto& [name, content] : storages) members.push_back({name, content});
  return framed(zip::frame(members, folder + "/data.pkl", std::ssize(pickle)), pickle);
}

void read_step(const Listing& listing) {
  Checkpoint checkpoint;
  if (!kDeepSpeedSave.lack(listing).empty()) return;
  for (const auto& [name, tensor] : kDeepSpeedSave.read(listing, checkpoint)) {
    const Chunk& chunk = tensor.chunks.at(0);
    const Payload payload = locate_payload(chunk, tensor.dtype);
    std::ignore = chunk.blob->read_string(payload.offset, chunk.length);
  }
}

}  // namespace

void run(const std::string& input) {
  static const std::vector<fs::path> files = copy_saves();
  if (input.empty()) return;
  const fs::path& file = files[static_cast<unsigned char>(input.front()) % files.size()];
  const std::string original = read_file(file, kMiB);
  put_file(file, with_pickle(original, std::string_view{input}.substr(1)));
  tolerate([&] { read_step(Listing(file.parent_path())); });
  put_file(file, original);
}

}  // namespace reloom::fuzz
