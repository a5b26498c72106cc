#include "open/restoring_mtp.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "containers/safetensors.h"
#include "layouts/megatron/layout.h"
#include "layouts/mtp.h"
#include "open/shards.h"

namespace reloom {
namespace {

// The source's layout, for a model that has its parameters at other indices.
Layout relabelled(const Source& source, const Model& model) {
  Layout layout = source.layout();
  for (StoredTensor& tensor : layout) {
    for (Piece& piece : tensor.pieces) {
      if (piece.parameter == Piece::kPadding) continue;
      piece.parameter = model.index(source.model()[piece.parameter].role);
    }
  }
  return layout;
}

// Each MTP layer's parameter of this kind lies wherever `original` does.
void add_aliases(const Model& model, Kind kind, size_t original, Layout& layout) {
  for (StoredTensor& tensor : layout) {
    if (tensor.replica) continue;
    const std::vector<Piece> pieces = tensor.pieces;
    for (Piece piece : pieces) {
      if (piece.parameter != original) continue;
      for (int layer = model.layers(); layer < model.all_layers(); ++layer) {
        piece.parameter = model.index({kind, layer});
        tensor.pieces.push_back(piece);
      }
    }
  }
}

// The names of the tensors that the run started from, as far as they are at hand.
std::vector<std::string> starting_names(std::span<const fs::path> config_folders,
                                        const Supplied& supplied) {
  for (const fs::path& carried : config_folders) {
    const fs::path start = carried.parent_path();
    if (carried.filename() != kCarriedFolder || !is_present(carried / kConfigFile) ||
        !is_present(start / kDcpIndexFile)) {
      continue;
    }
    std::vector<std::string> keys =
        read_dcp(start, [](std::string_view) { return false; }).unwanted;
    if (std::ranges::any_of(keys, is_mtp_key)) return keys;
  }
  std::vector<std::string> names;
  if (supplied.folder.empty()) return names;
  if (const fs::path index = supplied.folder / kIndexFile; is_present(index)) {
    const Json files = read_json_object(index).value("weight_map", Json::object());
    for (const auto& item : files.items()) names.push_back(item.key());
  } else if (const fs::path file = supplied.folder / kSingleWeightsFile;
             is_present(file) && !is_lfs_pointer(file)) {
    for (const auto& [name, tensor] : read_safetensors(open_blob(file)).tensors) {
      names.push_back(name);
    }
  }
  return names;
}

// The tensors must say so too: a trainer's save is plain, though its config may be the base's.
bool is_quantized_like(const Checkpoint& checkpoint, const Checkpoint& base) {
  const auto settings_of = [](const Checkpoint& each) {
    return each.config->value("quantization_config", Json());
  };
  const auto is_fp8 = [](const SourceChunk& chunk) {
    return chunk.computed_from() == Encoding::kFp8;
  };
  return settings_of(checkpoint) == settings_of(base) &&
         std::ranges::any_of(checkpoint.source->chunks(), is_fp8);
}

void borrow_mtp(const Model& model, const Source& base, bool decode, Layout& layout,
                Container& container) {
  const Model& theirs = base.model();
  for (StoredTensor tensor : base.layout()) {
    const Role first = theirs[tensor.pieces.front().parameter].role;
    const bool table = first.kind == Kind::kMtpEmbedding || first.kind == Kind::kMtpHead;
    if (!theirs.is_mtp(first) || (table && !model.architecture().mtp_vocabulary)) continue;
    for (Piece& piece : tensor.pieces) {
      const Parameter& parameter = theirs[piece.parameter];
      Role role = parameter.role;
      role.layer += model.layers() - theirs.layers();
      piece.parameter = model.index(role);
      if (model[piece.parameter].size != parameter.size) {
        fail("{} has another size there", parameter.role.name());
      }
    }
    ContainerTensor stored = base.container().at(tensor.name);
    // Or one FP8 layer would make the whole output an FP8 model.
    if (decode && stored.computed_from) stored.computed_from = Encoding::kBF16;
    tensor.name += " (restored)";  // A deeper model has a layer of its own by that name.
    container.emplace(tensor.name, std::move(stored));
    layout.push_back(std::move(tensor));
  }
}

void add_mtp_of(const Checkpoint& base, Checkpoint& checkpoint) {
  const Source& source = *checkpoint.source;
  const Architecture& theirs = base.model().architecture();
  Architecture architecture = source.model().architecture();
  architecture.mtp_layers = theirs.mtp_layers;
  // Tables of another vocabulary are of no use, and engines need none.
  architecture.mtp_vocabulary = theirs.mtp_vocabulary && theirs.vocab == architecture.vocab;
  const auto model = std::make_shared<const Model>(std::move(architecture));
  Layout layout = source.layout();
  Container container = source.container();
  borrow_mtp(*model, *base.source, !is_quantized_like(checkpoint, base), layout, container);
  checkpoint.source = std::make_shared<Source>(model, std::move(layout), std::move(container));
  checkpoint.inputs.insert(checkpoint.inputs.end(), base.inputs.begin(), base.inputs.end());
}

}  // namespace

bool should_share_vocabulary(const Architecture& architecture,
                             std::span<const fs::path> config_folders, const Supplied& supplied) {
  if (architecture.mtp_layers == 0 || architecture.mtp_vocabulary) return false;
  const ModelDescription start = with_held_mtp({std::make_shared<const Model>(architecture), {}},
                                               starting_names(config_folders, supplied));
  const Architecture& had = start.model->architecture();
  return had.mtp_layers == 0 || had.mtp_vocabulary;
}

void share_vocabulary_with_mtp(Checkpoint& checkpoint, std::span<const fs::path> config_folders,
                               const Supplied& supplied) {
  const Source& source = *checkpoint.source;
  Architecture architecture = source.model().architecture();
  if (!should_share_vocabulary(architecture, config_folders, supplied)) return;
  architecture.mtp_vocabulary = true;
  const auto model = std::make_shared<const Model>(std::move(architecture));
  const size_t embedding = model->index({Kind::kEmbedding});
  Layout layout = relabelled(source, *model);
  add_aliases(*model, Kind::kMtpEmbedding, embedding, layout);
  add_aliases(*model, Kind::kMtpHead, model->find({Kind::kHead}).value_or(embedding), layout);
  checkpoint.source =
      std::make_shared<Source>(model, std::move(layout), source.container(), supplied.tolerant);
}

void restore_mtp(Checkpoint& checkpoint, const Supplied& supplied) {
  const Architecture& architecture = checkpoint.model().architecture();
  // A tolerant opening is for a comparison, which must see what is missing.
  if (architecture.mtp_layers > 0 || supplied.tolerant || !supplied.config || !supplied.base ||
      with_declared_mtp(architecture, supplied.config->values).mtp_layers == 0) {
    return;
  }
  const std::string context =
      fmt::format("restoring {} from {} (to do without it, give its config.json alone)", kMtpRule,
                  supplied.folder.string());
  in_context(context, [&] {
    const std::optional<Checkpoint> base = supplied.base();
    if (!base || base->model().architecture().mtp_layers == 0) return;
    add_mtp_of(*base, checkpoint);
    checkpoint.notes.push_back(fmt::format(
        "the checkpoint has no {}, so that of {} is restored, as it was before training", kMtpRule,
        base->path.string()));
  });
}

}  // namespace reloom
