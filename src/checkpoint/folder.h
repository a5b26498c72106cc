#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace reloom {

// The names that tell what a folder is.
constexpr std::string_view kConfigFile = "config.json";
constexpr std::string_view kSingleWeightsFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr std::string_view kTrackerFile = "latest_checkpointed_iteration.txt";
constexpr std::string_view kTrainStateTrackerFile = "latest_train_state.pt";
constexpr std::string_view kDcpIndexFile = ".metadata";
constexpr std::string_view kMegatronMarkerFile = "metadata.json";
constexpr std::string_view kCommonStateFile = "common.pt";
constexpr std::string_view kRunConfigFile = "run_config.yaml";
// Where layouts with no place for them carry the Hugging Face config and tokenizer.
constexpr std::string_view kCarriedFolder = "hf";

// NeMo Automodel's names.
constexpr std::string_view kAutomodelFolder = "model";
constexpr std::string_view kAutomodelSettingsFolder = ".hf_metadata";
constexpr std::string_view kAutomodelFileMap = "fqn_to_file_index_mapping.json";
constexpr std::string_view kConsolidatedFolder = "consolidated";

// Folders that Reloom builds output in start with this.
constexpr std::string_view kStagingPrefix = ".reloom-partial-";

// True for a broken link too, which should fail when opened and not pass for absent.
bool is_present(const fs::path& path);

// Whether the file is what Git leaves in place of one that it has not fetched.
bool is_lfs_pointer(const fs::path& path);

// Whether `inner` is `outer` or lies in it. Both must be canonical.
bool lies_within(const fs::path& inner, const fs::path& outer);

// The number in a name such as "iter_0000007".
std::optional<std::int64_t> numbered(std::string_view name, std::string_view prefix);

}  // namespace reloom
