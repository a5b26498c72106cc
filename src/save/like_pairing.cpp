#include "save/like_pairing.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "base/json.h"
#include "base/text.h"
#include "layouts/carried.h"
#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/hooked.h"
#include "models/carried.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

// A copy in a multi-token prediction layer, of an embedding or a head that the model holds once.
void repeat_originals(const Release& release, Counterparts& pairing) {
  const Model& theirs = release.model();
  const std::set<const StoredTensor*> paired(pairing.released.begin(), pairing.released.end());
  const auto first_of = [](const StoredTensor* tensor) {
    return tensor == nullptr ? Piece::kPadding : tensor->pieces.front().parameter;
  };
  for (const StoredTensor& tensor : release.layout()) {
    const size_t first = first_of(&tensor);
    if (first == Piece::kPadding || !theirs[first].original || paired.contains(&tensor)) continue;
    const auto is_beside = [&](const StoredTensor* other) {
      return first_of(other) != Piece::kPadding &&
             theirs[first_of(other)].layer == theirs[first].layer &&
             theirs[first_of(other)].is_mtp();
    };
    const auto original = std::ranges::find(pairing.released, theirs[first].original, first_of);
    if (original == pairing.released.end() || std::ranges::none_of(paired, is_beside)) continue;
    StoredTensor copy = pairing.layout[original - pairing.released.begin()];
    copy.name = tensor.name;
    copy.replica = true;
    pairing.layout.push_back(std::move(copy));
    pairing.released.push_back(&tensor);
  }
}

// As if the release's files were being opened as this model.
Counterparts pair_by_family(const Model& model, const Release& release) {
  const Container& keys = release.checkpoint().source->container();
  const auto has = [&](std::string_view name) {
    const StoredTensor* tensor = release.find(name);
    // Packed experts have rows of their own, which the names of their planes show.
    return tensor == nullptr ? keys.contains(name) : !tensor->codec || !tensor->codec->needs_rows;
  };
  const auto shape_of = [&](std::string_view name) -> const Dims* {
    const StoredTensor* tensor = release.find(name);
    if (tensor == nullptr) return nullptr;
    return tensor->declared ? &*tensor->declared : &tensor->shape;
  };
  Counterparts pairing{stored_hf_layout(model, has).layout, {}};
  orient_stored_experts(model, shape_of, pairing.layout);
  std::erase_if(pairing.layout, is_all_padding);
  for (const StoredTensor& tensor : pairing.layout) {
    pairing.released.push_back(release.find(tensor.name));
  }
  repeat_originals(release, pairing);
  return pairing;
}

// Where transformers holds an expert's matrix in memory: the experts are stacked, and gate comes
// before up.
struct Stacking {
  std::string_view ending;
  std::string_view stack;
  int64_t part;
  int64_t parts;
};
constexpr auto kStackings = std::to_array<Stacking>({{".gate_proj.weight", "gate_up_proj", 0, 2},
                                                     {".up_proj.weight", "gate_up_proj", 1, 2},
                                                     {".up_proj.weight", "up_proj", 0, 1},
                                                     {".down_proj.weight", "down_proj", 0, 1},
                                                     {".w1.weight", "gate_up_proj", 0, 2},
                                                     {".w3.weight", "gate_up_proj", 1, 2},
                                                     {".w2.weight", "down_proj", 0, 1}});

// Whether it holds each stacked matrix as [in, out].
bool stacks_in_out(const Model& model) {
  return model.model_type() == "llama4" || model.model_type() == "llama4_text";
}

class NamePairer {
 public:
  NamePairer(const Model& model, const Json& config, const Release& release)
      : model_(model), config_(config), release_(release), taken_(model.parameters().size()) {
    choose_prefix();
  }

  Counterparts pair() {
    for (const StoredTensor& theirs : release_.layout()) {
      std::optional<StoredTensor> ours = whole(theirs);
      if (!ours) ours = one_expert(theirs);
      if (!ours) ours = tied_head(theirs);
      if (ours) add(std::move(*ours), &theirs);
    }
    for (size_t index = 0; index < taken_.size(); ++index) {
      const Parameter& parameter = model_[index];
      if (!taken_[index]) {
        add(carried_tensor(model_, index, parameter.name), nullptr);
      } else if (*taken_[index] != parameter.values()) {
        fail("it has only some of the experts in {}", parameter.name);
      }
    }
    return std::move(pairing_);
  }

 private:
  // A release may be of the model inside the one that has the head, and lack that one's prefix.
  void choose_prefix() {
    std::map<std::string_view, int64_t> gains;
    for (const Parameter& parameter : model_.parameters()) {
      const std::string_view name = parameter.name;
      const size_t length = name.find('.') + 1;
      const std::string rest(name.substr(length));
      if (length > 0 && release_.find(name) == nullptr && release_.find(rest) != nullptr &&
          !model_.find(rest)) {
        ++gains[name.substr(0, length)];
      }
    }
    if (gains.size() == 1) prefix_ = gains.begin()->first;
  }

  [[nodiscard]] std::optional<size_t> find(const std::string& name) const {
    const std::optional<size_t> found = model_.find(name);
    return found || release_.find(prefix_ + name) != nullptr ? found : model_.find(prefix_ + name);
  }

  [[nodiscard]] std::optional<StoredTensor> whole(const StoredTensor& theirs) const {
    std::optional<size_t> index = find(theirs.name);
    if (!index && !theirs.codec) index = find(release_.entry_of(theirs.name).first);
    if (!index || is_all_padding(theirs)) return std::nullopt;
    StoredTensor ours = carried_tensor(model_, *index, theirs.name);
    if (is_turned_by_packing(theirs) && ours.shape.size() == 3) {
      Piece& piece = ours.pieces.front();
      std::swap(ours.shape[1], ours.shape[2]);
      std::swap(piece.along[kRow].axis, piece.along[kColumn].axis);
      ours.declared.reset();
    }
    return ours;
  }

  // Whether the tensor of this name is the other way round when it is not quantized.
  [[nodiscard]] bool is_turned_by_packing(const StoredTensor& theirs) const {
    if (!theirs.codec || !theirs.codec->needs_rows) return false;
    if (plain_.empty()) plain_ = hf_layout(release_.model());
    const auto twin = std::ranges::find(plain_, theirs.name, &StoredTensor::name);
    return twin != plain_.end() &&
           twin->pieces.front().transposed() != theirs.pieces.front().transposed();
  }

  [[nodiscard]] std::optional<StoredTensor> one_expert(const StoredTensor& theirs) const {
    const std::string_view name = theirs.name;
    for (const auto& [ending, stack, part, parts] : kStackings) {
      if (!name.ends_with(ending) || theirs.shape.size() != 2) continue;
      const std::string_view module = name.substr(0, name.size() - ending.size());
      const std::string_view list = module.substr(0, module.rfind('.') + 1);
      const std::optional<int64_t> expert = parse_count(module.substr(list.size()));
      const std::optional<size_t> index = find(fmt::format("{}{}", list, stack));
      if (!expert || !index || !list.ends_with(".experts.")) continue;
      const Parameter& parameter = model_[*index];
      if (parameter.shape != Dims(parameter.size) || *expert >= parameter.size[kExpert]) continue;
      const Axis outputs = stacks_in_out(model_) ? kColumn : kRow;
      const Axis inputs = outputs == kRow ? kColumn : kRow;
      const int64_t rows = parameter.size[outputs] / parts;
      Piece piece{.parameter = *index, .region = {}, .origin = {0, 0}, .along = {}};
      piece.region[kExpert] = {*expert, 1};
      piece.region[outputs] = {part * rows, rows};
      piece.region[inputs] = {0, parameter.size[inputs]};
      piece.along[outputs].axis = 0;
      piece.along[inputs].axis = 1;
      return StoredTensor{theirs.name, {rows, parameter.size[inputs]}, {piece}};
    }
    return std::nullopt;
  }

  // The release's own head would be stale.
  [[nodiscard]] std::optional<StoredTensor> tied_head(const StoredTensor& theirs) const {
    if (!is_head_name(theirs.name) || !ties_head(config_)) return std::nullopt;
    std::vector<size_t> embeddings;
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      const Parameter& parameter = model_[index];
      if (is_embedding_name(parameter.name) && parameter.shape.size() == 2 &&
          parameter.shape.back() == theirs.shape.back()) {
        embeddings.push_back(index);
      }
    }
    if (embeddings.size() != 1) return std::nullopt;
    StoredTensor ours = carried_tensor(model_, embeddings.front(), theirs.name);
    ours.replica = true;
    return ours;
  }

  void add(StoredTensor ours, const StoredTensor* theirs) {
    std::optional<int64_t>& taken = taken_[ours.pieces.front().parameter];
    if (!ours.replica) taken = taken.value_or(0) + volume(ours.shape);
    pairing_.layout.push_back(std::move(ours));
    pairing_.released.push_back(theirs);
  }

  const Model& model_;
  const Json& config_;
  const Release& release_;
  std::string prefix_;
  mutable Layout plain_;
  std::vector<std::optional<int64_t>> taken_;  // The values of each parameter that have a place.
  Counterparts pairing_;
};

}  // namespace

Counterparts pair_tensors(const Model& model, const Json& config, const Release& release) {
  return model.is_carried() ? NamePairer(model, config, release).pair()
                            : pair_by_family(model, release);
}

}  // namespace reloom
