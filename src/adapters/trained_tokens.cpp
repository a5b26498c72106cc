#include "adapters/trained_tokens.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "models/tensor_names.h"

namespace reloom {
namespace {

using TokenList = std::vector<int64_t>;

const TokenList* tokens_of_embedding(const AdapterSettings& settings) {
  for (const auto& [ending, tokens] : settings.tokens) {
    if (is_embedding_name(ending + ".weight")) return &tokens;
  }
  return nullptr;
}

const TokenList& tokens_of(const AdapterSettings& settings, const std::string& module) {
  const TokenList* found = nullptr;
  for (const auto& [ending, tokens] : settings.tokens) {
    if (!module.ends_with(ending)) continue;
    if (found != nullptr && *found != tokens)
      fail("the config gives {} two lists of trainable tokens", module);
    found = &tokens;
  }
  // A tied head's copy of the embedding's rows.
  if (found == nullptr && is_head_name(module + ".weight")) found = tokens_of_embedding(settings);
  if (found == nullptr) {
    fail(
        "it holds trained tokens for {}, but the config's trainable_token_indices does not say "
        "which",
        module);
  }
  return *found;
}

}  // namespace

TrainedRows view_trained_rows(const AdapterSettings& settings, const std::string& module,
                              const AdapterTensors::Entry& entry, const Model& model,
                              size_t parameter) {
  const Dims& shape = model[parameter].shape;
  if (shape.size() != 2) fail("{} is no matrix, so it has no rows for tokens", module);
  const TokenList& tokens = tokens_of(settings, module);
  if (const int64_t last = std::ranges::max(tokens); last >= shape[0]) {
    fail(
        "the adapter trained token {}, but {} has only {} rows. Check that it was trained on this "
        "model",
        last, module, shape[0]);
  }
  return {parameter, tokens, view_factor(entry, Packing::kLoraB, 1, std::ssize(tokens), shape[1])};
}

void require_trained_rows(const AdapterSettings& settings, const Container& tensors, bool tied) {
  const TokenList* embeddings = tokens_of_embedding(settings);
  for (const auto& [module, tokens] : settings.tokens) {
    const bool shares =
        tied && is_head_name(module + ".weight") && embeddings != nullptr && *embeddings == tokens;
    const std::string ending = fmt::format("{}{}", module, kTokensEnding);
    const auto is_theirs = [&](const auto& entry) { return entry.first.ends_with(ending); };
    if (shares || std::ranges::any_of(tensors, is_theirs)) continue;
    fail(
        "the config has trainable tokens, but no tensor's name ends with {}; the adapter is "
        "incomplete",
        ending);
  }
}

}  // namespace reloom
