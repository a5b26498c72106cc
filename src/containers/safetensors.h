#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "containers/container.h"

namespace reloom {

struct SafetensorsFile {
  Container tensors;  // One chunk each.
  std::map<std::string, std::string> metadata;

  // Whether torch's distributed checkpoint wrote it, so that its tensors may be boxes of others.
  [[nodiscard]] bool may_hold_pieces() const;
};

// Reads the header, and checks that the tensors fill the rest of the file exactly.
SafetensorsFile read_safetensors(const BlobPtr& blob);

// Joins whole files. A tensor that is in two of them is an error.
Container read_safetensors_files(std::span<const std::filesystem::path> paths);

// Reads the files that a model.safetensors.index.json names. They must hold exactly the tensors
// that it lists for them.
Container read_sharded_safetensors(const std::filesystem::path& index_path);

// The same for shards in another format, which `read` reads.
Container read_indexed_files(const std::filesystem::path& index_path,
                             Container (*read)(const BlobPtr& blob));

// Joins the files of ranks that each saved boxes of tensors, as torch's distributed checkpoint
// does. They state no whole shapes, so each is the smallest that holds its boxes.
Container read_safetensors_pieces(std::span<const std::filesystem::path> paths);

struct SafetensorsEntry {
  std::string name;
  DType dtype = DType::kBF16;
  std::vector<int64_t> shape;

  [[nodiscard]] int64_t bytes() const;
};

// All that precedes the data, for tensors laid back to back in the order given. Its length is a
// multiple of 4096, so that the data starts on a page. `as_pieces` marks each as a rank's box.
std::string safetensors_header(std::span<const SafetensorsEntry> entries, bool as_pieces = false);
// The same, with this metadata alone.
std::string safetensors_header_with(const std::map<std::string, std::string>& metadata,
                                    std::span<const SafetensorsEntry> entries);

struct SafetensorsShard {
  std::string file;
  std::vector<SafetensorsEntry> entries;
};

// The text of model.safetensors.index.json.
std::string safetensors_index(std::span<const SafetensorsShard> shards);

}  // namespace reloom
