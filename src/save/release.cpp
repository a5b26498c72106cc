#include "save/release.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "models/carried.h"
#include "open/carrying.h"
#include "open/opening.h"
#include "patches/patching.h"
#include "publish/recipe.h"

namespace reloom {
namespace {

std::pair<std::string, int64_t> first_byte_of(const ContainerTensor& tensor) {
  const Chunk& chunk = tensor.chunks.front();
  return {chunk.blob->name(), chunk.offset};
}

}  // namespace

Release::Release(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
  checkpoint.source->require_flawless();
  if (!has_recipe(checkpoint) || checkpoint.unmerged ||
      checkpoint.details.contains(kPatchesDetail)) {
    fail("a release must be opened from its files as they are, with no adapter or patch");
  }
  if (checkpoint.layout != "hf" || !is_safetensors_folder(checkpoint.path)) {
    fail("{} is no Hugging Face folder of safetensors, as a release must be; convert it --to hf",
         name());
  }
  const fs::path own = checkpoint.path / kConfigFile;
  config_ = is_present(own) ? std::make_shared<Json>(read_json_object(own)) : checkpoint.config;
  for (const std::string& file : list_folder(checkpoint.path)) {
    if (describes_encoding(file)) encoding_files_[file] = open_blob(checkpoint.path / file);
  }
  check_encodings();
  stored_ = read_safetensors_folder(checkpoint.path);
  for (const StoredTensor& tensor : layout()) by_name_[tensor.name] = &tensor;
}

void Release::check_encodings() const {
  bool decoded = false;
  for (const StoredTensor& tensor : layout()) {
    if (!tensor.codec) continue;
    decoded = true;
    if (tensor.codec->writing == Codec::Writing::kByEncoding) continue;
    fail(
        "the release {} is in a form of {} that Reloom reads but cannot write. Name another "
        "encoding with "
        "--quant, in place of --like",
        name(), tensor.codec->name);
  }
  const bool declared = declares_quantization(*config_) || !encoding_files_.empty();
  if (!decoded && declared && holds_codes(checkpoint_.source->container())) {
    fail(
        "the release {} is in a quantization that Reloom cannot decode or write. Name another "
        "encoding with --quant, in place of --like",
        name());
  }
}

const StoredTensor* Release::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const Container::value_type& Release::entry_of(const Container::value_type& opened) const {
  const auto& [key, tensor] = opened;
  const auto same = stored_.find(key);
  if (same != stored_.end() && first_byte_of(same->second) == first_byte_of(tensor)) return *same;
  if (by_place_.empty()) {
    for (const auto& entry : stored_) {
      if (volume(entry.second.shape) > 0) by_place_[first_byte_of(entry.second)] = &entry;
    }
  }
  const auto found = by_place_.find(first_byte_of(tensor));
  if (found != by_place_.end() && found->second->second.shape == tensor.shape)
    return *found->second;
  // Such as a value head, which has a file to itself.
  if (fs::path(first_byte_of(tensor).first).parent_path() ==
      (checkpoint_.path / "").parent_path()) {
    return opened;
  }
  fail("tensor {} is not in the files of the release {}; open that with no other config", key,
       name());
}

const Container::value_type& Release::entry_of(const std::string& key) const {
  return entry_of(*checkpoint_.source->container().find(key));
}

const CodedTensor& Release::cells_of(const StoredTensor& tensor) const {
  const Source& source = *checkpoint_.source;
  const auto is_its = [&](const Fragment& fragment) {
    return fragment.coded != nullptr && fragment.coded->stored == &tensor;
  };
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    for (const auto& fragments :
         {source.fragments(piece.parameter, piece.region[kExpert].begin), source.replicas()}) {
      const auto found = std::ranges::find_if(fragments, is_its);
      if (found != fragments.end()) return *found->coded;
    }
  }
  fail("internal error: tensor {} of the release has no cells", tensor.name);
}

}  // namespace reloom
