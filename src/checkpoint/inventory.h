#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "containers/container.h"

// Which files of a folder travel with the weights. Names are paths relative to the folder, and that
// of a subfolder which was not entered ends with a slash.
namespace reloom {

struct Inventory {
  Companions files;
  std::vector<std::string> left_behind;  // As in a Checkpoint.
};

// Neither list has the config, the safetensors at the top, or what `elsewhere` names: the absolute
// paths of files and subfolders that are taken care of.
Inventory take_inventory(const fs::path& folder, std::span<const fs::path> elsewhere,
                         bool keeps_encoding = false);

// Of a hub repository's files, those that an inventory may want. With `weights`, also those that
// may hold tensors which the index leaves out.
std::vector<std::string> files_to_fetch(const std::vector<std::string>& names, bool weights);

// Whether the tensors are a language model's, in any stack's names.
bool is_whole_model(const Container& tensors);

// A phrase for Checkpoint::left_behind.
std::string describe_left_behind(const fs::path& folder, std::span<const std::string> names,
                                 std::string_view reason);

}  // namespace reloom
