#include "layouts/megatron/layout.h"

#include <map>

#include "layouts/idle.h"
#include "layouts/megatron/hybrid.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace {

constexpr auto kHybridPlaces = std::to_array<Place>({{"decoder.final_norm.weight", "final_norm"}});

// The key under which the local spec saves a tensor of that name.
std::string local_key(const Model& model, const std::string& name) {
  for (const Module* module : megatron_family(model).modules) {
    for (const auto& [own, key] : module->local_keys) {
      if (name == own) return std::string(key);
    }
  }
  return name;
}

// The endings of the keys that a row's parts have each to themselves. Empty if they share one.
std::vector<std::string> sections_of(const Placed& placed, LayerKeys keys) {
  std::vector<std::string> endings;
  for (const std::string_view word : words_of(placed.place.sections)) {
    endings.push_back(fmt::format(".{}", word));
  }
  const bool gated = placed.place.split == Split::kEachPart && placed.parts.size() == 2;
  if (endings.empty() && gated && keys == LayerKeys::kSingleton) return {"_w", "_v"};
  return endings;
}

class KeyBuilder {
 public:
  KeyBuilder(const Model& model, const MegatronOptions& options)
      : model_(model), options_(options) {}

  Layout build() && {
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      const std::optional<Placed> placed = megatron_placed(model_, index, options_.layer_keys);
      if (placed) add(*placed, model_[index].use == Use::kHead);
    }
    if (options_.tied_head_stored) {
      add(megatron_head(model_), true);
      layout_.back().replica = true;
    }
    return std::move(layout_);
  }

 private:
  // Within the layer. Any but the first are copies.
  [[nodiscard]] std::vector<std::string> keys_of(const Placed& placed,
                                                 const std::string& prefix) const {
    const std::vector<std::string> names = placed.names();
    if (megatron_family(model_).megatron.one_spec) return {names.front()};
    std::vector keys = {names.front(), local_key(model_, names.back())};
    if (options_.spec != Spec::kBoth) return {keys[options_.spec == Spec::kLocal ? 1 : 0]};
    if (keys[0] == keys[1]) return {keys[0]};
    if (placed.place.local_first) std::swap(keys[0], keys[1]);
    if (!options_.has) return keys;
    const std::string first = keys[0];
    std::erase_if(keys, [&](const std::string& key) { return !options_.has(prefix + key); });
    return keys.empty() ? std::vector{first} : keys;
  }

  void add(const Placed& placed, bool is_head) {
    const Parameter& first = model_[placed.parts.front()];
    Stem stem = megatron_stem(model_, first.tower, options_.layer_keys);
    if (options_.rootless && first.is_text()) stem.root = "";
    const bool stacked = first.layer != kNoLayer && is_stacked(stem, options_.layer_keys);
    const int layer = layer_number(model_, first, stem);
    const bool from_top = placed.place.names.starts_with('/');
    const std::string prefix =
        options_.prefix +
        (from_top
             ? ""
             : prefixes_of(first, stem, stacked ? std::nullopt : std::optional(layer)).front());
    const bool apart = options_.layer_keys == LayerKeys::kSingleton;

    for (bool replica = false; std::string & key : keys_of(placed, prefix)) {
      if (first.per_expert) key = within_experts(key, apart ? "experts.{}." : "experts.");
      const SavedName saved =
          saved_name(model_, options_.layer_keys, first, key.substr(from_top ? 1 : 0));
      key = saved.name;
      Layout tensors;
      const std::vector<std::string> sections = sections_of(placed, options_.layer_keys);
      if (sections.empty()) add_resolved(model_, placed, prefix + key, tensors);
      for (size_t part = 0; part < sections.size(); ++part) {
        Placed section{placed.place, {placed.parts.at(part)}, placed.bias};
        section.place.groups = nullptr;
        add_resolved(model_, section, prefix + key + sections[part], tensors);
      }
      for (StoredTensor& tensor : tensors) {
        tensor.replica = replica;
        if (placed.place.split == Split::kVocabulary) {
          pad_rows(tensor, is_head ? options_.head_rows : options_.embedding_rows);
        }
        if (stacked) {
          stack(saved, tensor);
        } else {
          layout_.push_back(std::move(tensor));
        }
      }
      replica = true;
    }
  }

  void stack(const SavedName& saved, const StoredTensor& slice) {
    const auto prepend = [](int64_t first, const Dims& rest) {
      Dims dims = {first};
      for (const int64_t value : rest) dims.push_back(value);
      return dims;
    };
    const auto [entry, is_new] = stacks_.try_emplace(slice.name, layout_.size());
    if (is_new) {
      StoredTensor& all = layout_.emplace_back(slice);
      all.shape = prepend(saved.layers, slice.shape);
      if (slice.declared) all.declared = prepend(saved.layers, *slice.declared);
      all.pieces.clear();
      all.stacked = true;
    }
    for (Piece piece : slice.pieces) {
      piece.origin = prepend(saved.index, piece.origin);
      for (Along& along : piece.along) along.axis += along.axis == Along::kNowhere ? 0 : 1;
      layout_[entry->second].pieces.push_back(piece);
    }
  }

  const Model& model_;
  const MegatronOptions& options_;
  Layout layout_;
  std::map<std::string, size_t> stacks_;
};

LayerKeys stored_layer_keys(const Model& model, bool rootless, const HasTensor& has) {
  const std::string root(rootless ? "" : megatron_family(model).megatron.root);
  // Only a hybrid model ends in this norm.
  const bool undoubled = is_hybrid(model, LayerKeys::kPerLayer) &&
                         !is_hybrid(model, LayerKeys::kUndoubled) &&
                         has(root + "decoder.final_layernorm.weight");
  const LayerKeys by_layer = undoubled ? LayerKeys::kUndoubled : LayerKeys::kPerLayer;
  Stem stem = megatron_stem(model, Tower::kMain, by_layer);
  stem.root = root;
  LayerKeys keys = is_hybrid(model, by_layer) ? by_layer : LayerKeys::kStacked;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    const Parameter& parameter = model[index];
    if (parameter.tower != Tower::kMain || parameter.layer == kNoLayer) continue;
    const std::optional<Placed> placed = megatron_placed(model, index, by_layer);
    if (!placed) continue;
    std::string key = placed->names().front();
    if (parameter.per_expert) key = within_experts(key, "experts.0.");
    key.insert(0, prefixes_of(parameter, stem, layer_number(model, parameter, stem)).front());
    if (placed->place.split == Split::kEachPart && has(key + "_w")) return LayerKeys::kSingleton;
    if (parameter.per_expert && has(key)) return LayerKeys::kSingleton;  // It has no gate.
    if (has(key)) keys = by_layer;
  }
  return keys;
}

std::string key_outside_layers(const Model& model, const Placed& placed, bool rootless) {
  return std::string(rootless ? "" : megatron_family(model).megatron.root) + placed.names().front();
}

bool has_component(std::string_view key, std::string_view component) {
  return ("." + std::string(key.substr(0, key.find('/'))) + ".")
             .find("." + std::string(component) + ".") != std::string::npos;
}

}  // namespace

const Family& megatron_family(const Model& model) {
  const Family& family = model.family("Megatron");
  if (family.megatron.lacking.empty()) return family;
  fail("{} has no Megatron layout: {}", family.model_type, family.megatron.lacking);
}

Placed megatron_place_of(const Model& model, size_t parameter, LayerKeys keys) {
  const Places& own = megatron_family(model).megatron.places;
  const Module& module = *model[parameter].module;
  const auto hybrid = std::span(kHybridPlaces).first(is_hybrid(model, keys) ? 1 : 0);
  std::optional<Placed> placed = placed_with(model, parameter, {own, hybrid, module.megatron});
  if (!placed) {
    fail("Reloom has no Megatron layout for the {} of {} ({})", module.name, model.model_type(),
         model[parameter].name);
  }
  return std::move(*placed);
}

std::optional<Placed> megatron_placed(const Model& model, size_t parameter, LayerKeys keys) {
  Placed placed = megatron_place_of(model, parameter, keys);
  if (placed.parts.front() != parameter) return std::nullopt;
  return placed;
}

Placed megatron_head(const Model& model) {
  if (!has_language_head(model.settings())) return megatron_place_of(model, model.index("score"));
  Placed head =
      tied_head(model, {megatron_family(model).megatron.places, modules::decoder().megatron});
  head.parts = {model.head()};
  return head;
}

Stem megatron_stem(const Model& model, Tower tower, LayerKeys keys) {
  const FamilyInMegatron& family = megatron_family(model).megatron;
  Stem stem = family.stems[static_cast<size_t>(tower)];
  if (tower > Tower::kMtp) return stem;
  stem.root = family.root;
  if (!is_hybrid(model, keys)) return stem;
  stem.layer_a_module = true;
  stem.stacking = Stem::Stacking::kNever;
  if (tower == Tower::kMtp) stem.inner = "mtp_model_layer.layers.";
  return stem;
}

bool is_stacked(const Stem& stem, LayerKeys keys) {
  return stem.stacking == Stem::Stacking::kAlways ||
         (stem.stacking == Stem::Stacking::kAsAsked && keys == LayerKeys::kStacked);
}

int megatron_layers(const Model& model, LayerKeys keys, Tower tower) {
  const Stem stem = megatron_stem(model, tower, keys);
  if (!stem.layer_a_module || !stem.inner.empty()) return model.layers(tower);
  int count = 0;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.tower == tower) count = std::max(count, parameter.block + 1);
  }
  return count;
}

int stacked_layers(const Model& model, LayerKeys keys, const Parameter& parameter) {
  if (!parameter.module->aside) return megatron_layers(model, keys, parameter.tower);
  return static_cast<int>(
      std::ranges::count(model.parameters(), parameter.local_name(), &Parameter::local_name));
}

LayerKeys held_layer_keys(const Model& model, std::span<const std::string> names) {
  if (megatron_family(model).megatron.hybrid != FamilyInMegatron::Hybrid::kDoubled) {
    return LayerKeys::kPerLayer;
  }
  const std::string_view root = megatron_family(model).megatron.root;
  // A hybrid model's stage may start with an MLP, but then has no attention in that layer.
  const auto has = [&](std::string_view module) {
    return std::ranges::any_of(names, [&](std::string_view name) {
      if (name.starts_with(root)) name.remove_prefix(root.size());
      return name.starts_with(fmt::format("decoder.layers.0.{}.", module));
    });
  };
  return has("mlp") && has("self_attention") ? LayerKeys::kUndoubled : LayerKeys::kPerLayer;
}

SavedName saved_name(const Model& model, LayerKeys keys, const Parameter& parameter,
                     std::string name) {
  const Stem stem = megatron_stem(model, parameter.tower, keys);
  const std::string_view typed = megatron_family(model).megatron.by_layer_type;
  if (typed.empty() || parameter.tower != Tower::kMain || !name.starts_with(typed)) {
    const int layers = is_stacked(stem, keys) ? stacked_layers(model, keys, parameter) : 1;
    return {std::move(name), layer_number(model, parameter, stem), layers};
  }
  const PerLayer types = model.settings()[kLayerTypes];
  const auto own = types.begin() + parameter.layer;
  return {name.insert(typed.size(), *own == kSlidingAttention ? "_sliding" : "_global"),
          static_cast<int>(std::count(types.begin(), own, *own)),
          static_cast<int>(std::ranges::count(types, *own))};
}

bool layers_differ(const Model& model) {
  const Stem stem = megatron_stem(model, Tower::kMain, LayerKeys::kStacked);
  const bool by_type = !megatron_family(model).megatron.by_layer_type.empty();
  std::map<std::pair<std::string_view, Dims>, int> counts;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.tower != Tower::kMain || parameter.layer == kNoLayer) continue;
    if (by_type && parameter.module == &modules::attention()) continue;
    ++counts[{parameter.local_name(), parameter.shape}];
  }
  return stem.layer_a_module || std::ranges::any_of(counts, [&](const auto& each) {
           return each.second != model.layers();
         });
}

std::string megatron_embedding_key(const Model& model, bool rootless) {
  return key_outside_layers(model, megatron_place_of(model, model.embedding()), rootless);
}

std::string within_experts(std::string name, std::string_view inserted) {
  constexpr std::string_view kExperts = "experts.";
  return name.insert(name.find(kExperts) + kExperts.size(), inserted);
}

bool is_mtp_key(std::string_view key) {
  return key.starts_with("mtp.layers.") || key.find(".mtp.layers.") != std::string_view::npos;
}

Layout megatron_layout(const Model& model, const MegatronOptions& options) {
  if (options.layer_keys == LayerKeys::kStacked && layers_differ(model)) {
    fail(
        "stacked layer keys need layers that are all alike, and this model mixes kinds, such as "
        "dense and MoE layers; it needs per-layer keys");
  }
  const auto padded = with_idle_weights(model, kIdleInMegatron);
  if (!padded) return KeyBuilder(model, options).build();
  return idle_as_padding(KeyBuilder(*padded, options).build(), *padded, model, !options.has);
}

MegatronOptions detect_megatron_options(
    const Model& model, const std::function<const Dims*(std::string_view)>& shape_of) {
  MegatronOptions options;
  options.has = [shape_of](std::string_view key) { return shape_of(key) != nullptr; };
  options.rootless = options.has(megatron_embedding_key(model, true));
  const std::string embedding = megatron_embedding_key(model, options.rootless);
  const std::string head = key_outside_layers(model, megatron_head(model), options.rootless);
  // NeMo 2 saves the wrapper's keys.
  if (options.has("module." + embedding)) options.prefix = "module.";
  const auto rows_of = [&](const std::string& key) {
    const Dims* shape = shape_of(options.prefix + key);
    return shape == nullptr || shape->empty() ? 0 : (*shape)[0];
  };
  options.embedding_rows = rows_of(embedding);
  if (has_language_head(model.settings())) options.head_rows = rows_of(head);
  options.tied_head_stored = model.is_tied() && options.has(options.prefix + head);
  options.layer_keys = stored_layer_keys(model, options.rootless, [&](std::string_view key) {
    return options.has(options.prefix + std::string(key));
  });
  return options;
}

std::string_view megatron_set_aside_rule(std::string_view key) {
  // By prefix: an optimizer's keys end in the model's own.
  std::string_view rest = key;
  while (rest.starts_with("chained_") && rest.find('.') != std::string_view::npos) {
    rest.remove_prefix(rest.find('.') + 1);
  }
  if (rest.starts_with("optimizer.") || rest.starts_with("optimizer/")) return kOptimizerRule;
  if (has_component(key, "_extra_state")) return kExtraStateRule;
  if (key.starts_with("rng_state") || key.starts_with("rerun_state_machine")) {
    return "trainer state";
  }
  return {};
}

std::string_view name_of(LayerKeys keys) {
  if (keys == LayerKeys::kSingleton) return "singleton";
  if (keys == LayerKeys::kUndoubled) return "undoubled";
  return keys == LayerKeys::kStacked ? "stacked" : "per-layer";
}

}  // namespace reloom
