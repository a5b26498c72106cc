#include "adapters/vocabulary.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/adapter_tensors.h"
#include "adapters/live_names.h"
#include "adapters/plain_names.h"
#include "base/json.h"
#include "models/carried.h"
#include "models/config.h"
#include "models/modules/decoder.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

using Entry = AdapterTensors::Entry;

constexpr const char* kVocabularyKey = "vocab_size";

class Zeros final : public Blob {
 public:
  explicit Zeros(int64_t size) : Blob("zeros", size) {}

 private:
  void read_checked(int64_t /*offset*/, std::span<std::byte> out) const override {
    std::ranges::fill(out, std::byte{0});
  }
};

// The first matrix of this kind that the adapter holds in full, or null.
const Entry* find_saved(const Container& tensors, const Model& model,
                        bool (*is_named)(std::string_view)) {
  for (const Entry& entry : tensors) {
    const std::string name = without_layer_wrappers(entry.first.substr(kModelWrapper.size()));
    if (entry.second.shape.size() != 2 || !is_weight_dtype(entry.second.dtype) || !is_named(name))
      continue;
    // In a carried model, such a name may be a classifier's, or another vocabulary's.
    const auto own = model.is_carried() ? LiveNames(model).find(name) : std::nullopt;
    if (!own || (!own->shape.empty() && own->shape[0] == count_tokens(model))) return &entry;
  }
  return nullptr;
}

bool is_head(const Parameter& parameter) {
  return parameter.use == Use::kHead || is_head_name(module_of(parameter.name) + ".weight");
}

// Those of a carried model that resize_token_embeddings resizes.
bool has_row_for_each_token(const Parameter& parameter, int64_t tokens) {
  return !parameter.shape.empty() && parameter.shape[0] == tokens &&
         (is_head(parameter) || is_embedding_name(parameter.name));
}

std::shared_ptr<const Model> resized_model(const Model& model, int64_t tokens, Json& config) {
  const int64_t before = count_tokens(model);
  const auto restate = [&](Json& part) {
    if (part.is_object() && part.value(kVocabularyKey, Json()) == before)
      part[kVocabularyKey] = tokens;
  };
  restate(config);
  if (config.contains("text_config")) restate(config["text_config"]);
  if (!model.is_carried()) {
    Settings settings = model.settings();
    settings.set(kVocab, tokens);
    config = write_config(settings, config);
    return std::make_shared<const Model>(settings);
  }
  std::vector<CarriedTensor> shapes;
  shapes.reserve(model.parameters().size());
  for (const Parameter& parameter : model.parameters()) {
    shapes.push_back({parameter.name, parameter.shape});
    if (has_row_for_each_token(parameter, before)) shapes.back().shape[0] = tokens;
  }
  return carried_model(config, std::move(shapes));
}

// Such as Gemma's embedding for each layer, or BART's final bias. Whether a class resizes them too
// is its own affair.
void refuse_other_tables(const Model& before, const Model& after) {
  const int64_t own = count_tokens(before);
  for (size_t index = 0; const Parameter& parameter : after.parameters()) {
    const bool is_resized = parameter.shape != before[index++].shape;
    const bool is_table = after.is_carried()
                              ? layer_of(parameter.name).empty() &&
                                    (parameter.name.find("embed_tokens") != std::string::npos ||
                                     parameter.name.ends_with("bias"))
                              : parameter.use == Use::kEmbedding && parameter.is_text();
    const bool by_token = std::ranges::count(parameter.shape, own) != 0;
    if (is_resized ? parameter.use == Use::kIndices : is_table && by_token) {
      fail(
          "the adapter has another number of tokens than the model, whose {} has a value for each "
          "too. {}",
          parameter.name, kMergeWithPeft);
    }
  }
}

// The rows that `source` lacks, from `saved` if that has them.
void add_rows(const Source& source, const Model& model, size_t index, const Entry* saved,
              Layout& layout, Container& container) {
  const Parameter& parameter = model[index];
  const int64_t first = source.model()[index].size[kRow];
  const Dims shape = {parameter.size[kRow] - first, parameter.size[kColumn]};
  Piece piece{index, parameter.whole(), {0, 0}, {{{}, {0}, {1}}}};
  piece.region[kRow] = {first, shape[0]};
  const bool is_given = saved != nullptr && saved->second.shape == parameter.shape;
  const DType dtype = is_given ? saved->second.dtype : DType::kF32;
  const int64_t line = shape[1] * size_of(dtype);
  Chunk chunk{Box::whole(shape), nullptr, 0, shape[0] * line};
  chunk.blob = is_given ? saved->second.chunks.front().blob : std::make_shared<Zeros>(chunk.length);
  if (is_given) chunk.offset = saved->second.chunks.front().offset + first * line;
  layout.push_back({parameter.name + " (added tokens)", shape, {piece}});
  container.emplace(layout.back().name,
                    ContainerTensor{dtype, shape, {chunk}, source.storage(index).origin});
}

Layout within_model(Layout layout, const Model& model) {
  for (StoredTensor& tensor : layout) {
    for (const Piece& piece : std::exchange(tensor.pieces, {})) {
      const auto part =
          piece.parameter == Piece::kPadding ? piece : piece.within(model[piece.parameter].whole());
      if (part) tensor.pieces.push_back(*part);
    }
  }
  return layout;
}

}  // namespace

int64_t count_tokens(const Model& model) {
  if (!model.is_carried()) return model.settings()[kVocab];
  int64_t most = 0;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.shape.size() == 2 && is_embedding_name(parameter.name))
      most = std::max(most, parameter.shape[0]);
  }
  return most;
}

void take_adapters_vocabulary(const AdapterSettings& settings, const Container& tensors,
                              Checkpoint& base) {
  const Model& before = base.model();
  const int64_t own = count_tokens(before);
  const Entry* embedding = find_saved(tensors, before, is_embedding_name);
  const Entry* head = find_saved(tensors, before, is_head_name);
  const Entry* either = embedding == nullptr ? head : embedding;
  // A head with fewer rows says nothing of the embedding: some train one as a classifier.
  int64_t tokens = embedding == nullptr ? own : embedding->second.shape[0];
  if (embedding == nullptr && head != nullptr) tokens = std::max(tokens, head->second.shape[0]);
  for (const auto& [module, trained] : settings.tokens) {
    if (either == nullptr) tokens = std::max(tokens, std::ranges::max(trained) + 1);
  }
  // Some carried models have more rows than their config has tokens.
  if (tokens == own ||
      (before.is_carried() && text_config(*base.config).value(kVocabularyKey, Json()) != own))
    return;

  Json config = *base.config;
  const std::shared_ptr<const Model> model = resized_model(before, tokens, config);
  refuse_other_tables(before, *model);
  Layout layout = within_model(base.source->layout(), *model);
  Container container = base.source->container();
  for (size_t index = 0; index < model->parameters().size(); ++index) {
    const Parameter& parameter = (*model)[index];
    if (parameter.size[kRow] <= before[index].size[kRow]) continue;
    const Entry* saved = is_head(parameter) && head != nullptr ? head : either;
    add_rows(*base.source, *model, index, saved, layout, container);
  }
  base.notes.push_back(
      fmt::format("the adapter was trained with {} tokens, not the base's {}, and so {} is {}",
                  tokens, own, kVocabularyKey, tokens));
  base.config = std::make_shared<Json>(std::move(config));
  base.source = std::make_shared<Source>(model, std::move(layout), std::move(container));
}

void require_new_rows(const Model& base, const Model& resized, const Changes& changes) {
  const int64_t own = count_tokens(base);
  const int64_t tokens = count_tokens(resized);
  for (size_t index = 0; index < resized.parameters().size() && tokens > own; ++index) {
    const Parameter& parameter = resized[index];
    const std::optional<size_t> earlier = base.find(parameter.name);
    // Multi-token prediction's copies take the new rows of the saved embedding and head.
    const size_t origin = parameter.original.value_or(index);
    const auto replaces = [&](const Replacement& replacement) {
      return replacement.place.pieces.front().parameter == origin;
    };
    const auto fills = [&](const TrainedRows& rows) {
      const auto is_new = [&](int64_t token) { return token >= own; };
      return rows.parameter == index && std::ranges::count_if(rows.tokens, is_new) == tokens - own;
    };
    if ((earlier && base[*earlier].shape == parameter.shape) ||
        std::ranges::any_of(changes.replacements, replaces) ||
        std::ranges::any_of(changes.trained_rows, fills)) {
      continue;
    }
    fail(
        "the adapter was trained with a vocabulary of {} tokens, but the base has {}, and neither "
        "has all the new rows of {}. Save the adapter with save_embedding_layers=True or with that "
        "in modules_to_save, or give the resized model as the base",
        tokens, own, parameter.name);
  }
}

}  // namespace reloom
