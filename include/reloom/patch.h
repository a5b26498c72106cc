#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reloom/reloom.h"

namespace reloom {

struct DiffOptions {
  /// "reloom", which `OpenOptions::patches` takes, or vLLM's "sparse_disk".
  std::string form = "reloom";
  /// For "sparse_disk": the checkpoint that the server started from, if that is not `before`.
  std::shared_ptr<const Weights> like{};
  bool dry_run = false;  ///< Reads both and reports, but writes nothing.
  bool overwrite = false;
  bool fsync = true;
};

/// What a patch holds, or would hold in a dry run.
struct PatchReport {
  std::filesystem::path path;
  std::int64_t bytes = 0;
  std::int64_t values = 0;  ///< Of the model. Quantized weights count bytes of codes, and scales.
  std::int64_t changed = 0;
  /// The fingerprints of the bits that it is for and that it gives, in 16 hexadecimal digits. Empty
  /// for "sparse_disk", which has none.
  std::string before{};
  std::string after{};
  std::vector<std::string> notes{};
};

/// Writes what changed from `before` to `after`, whatever their layouts are. The file appears whole
/// or not at all.
PatchReport diff(const Weights& before, const Weights& after, const std::filesystem::path& patch,
                 const DiffOptions& options = {}, const RunOptions& run = {});

/// The JSON object that `reloom inspect --json` prints. Empty if the path is no patch's.
std::optional<std::string> describe_patch(const std::filesystem::path& path);

}  // namespace reloom
