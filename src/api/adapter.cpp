#include "reloom/adapter.h"

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "api/state.h"
#include "base/json.h"
#include "base/text.h"
#include "models/tensor_names.h"
#include "open/open_lone_adapter.h"
#include "save/adapter_plan.h"
#include "save/save_adapter.h"
#include "verify/adapters.h"

namespace reloom {
namespace {

// The same in every layer.
std::string kind_of(const Parameter& parameter) {
  const std::optional<LayerName> layer = split_at_layer(parameter.name);
  if (!layer) return parameter.name;
  if (layer->list == "layers.") return std::string(layer->rest.substr(1));
  return fmt::format("{}N{}", layer->list, layer->rest);
}

Json describe_updates(const LoneAdapter& adapter) {
  struct Kind {
    std::set<size_t> parameters;
    std::set<int64_t> ranks;
    std::set<float> scales;
    bool dora = false;
  };
  std::map<std::string, Kind> kinds;
  for (const Update& update : adapter.fitted.changes.updates) {
    Kind& kind = kinds[kind_of(adapter.model()[update.parameter])];
    kind.parameters.insert(update.parameter);
    kind.ranks.insert(update.rows.rank);
    kind.scales.insert(update.scale);
    kind.dora |= update.magnitudes.has_value();
  }
  Json updates = Json::object();
  for (const auto& [name, kind] : kinds) {
    updates[name] = {{"count", kind.parameters.size()},
                     {"ranks", kind.ranks},
                     {"scales", kind.scales},
                     {"dora", kind.dora}};
  }
  return updates;
}

// Null for each layout that can hold it, and the reason for the others.
Json describe_refusals(const LoneAdapter& adapter) {
  Json refusals = Json::object();
  for (const char* layout : {"peft", "vllm", "sglang"}) {
    try {
      const AdapterPlan plan(adapter, layout);
      refusals[layout] = nullptr;
    } catch (const Error& error) {
      refusals[layout] = error.what();
    }
  }
  return refusals;
}

}  // namespace

struct Adapter::State {
  LoneAdapter adapter;
};

Adapter::Adapter(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Adapter Adapter::open(const fs::path& path, const OpenOptions& options) {
  if (!options.patches.empty()) fail("--patch is for a model, and does not apply to an adapter");
  return public_call(
      [&] { return Adapter(std::make_shared<State>(State{open_lone_adapter(path, options)})); });
}

std::vector<std::string> Adapter::notes() const { return state_->adapter.fitted.base.notes; }

std::string Adapter::describe() const {
  const LoneAdapter& adapter = state_->adapter;
  const Model& model = adapter.model();
  std::set<std::string> saved;
  for (const Replacement& replacement : adapter.fitted.changes.replacements) {
    for (const Piece& piece : replacement.place.pieces)
      saved.insert(kind_of(model[piece.parameter]));
  }
  std::map<std::string, size_t> tokens;
  for (const TrainedRows& rows : adapter.fitted.changes.trained_rows) {
    tokens[model[rows.parameter].name] = rows.tokens.size();
  }
  std::vector<std::string> companions;
  companions.reserve(adapter.companions.size());
  for (const auto& [name, blob] : adapter.companions) companions.push_back(name);
  return json_text({{"path", adapter.fitted.folder.string()},
                    {"layout", "adapter"},
                    {"family", model.model_type()},
                    {"base", adapter.base_name},
                    {"updates", describe_updates(adapter)},
                    {"saved", saved},
                    {"trained_tokens", tokens},
                    {"refusals", public_call([&] { return describe_refusals(adapter); })},
                    {"companions", companions},
                    {"notes", notes()}});
}

SaveReport Adapter::save(const fs::path& destination, const Target& target,
                         const SaveOptions& options, const RunOptions& run) const {
  return public_call(
      [&] { return save_adapter(state_->adapter, destination, target, options, run); });
}

Verdict verify(const Adapter& a, const Adapter& b, const RunOptions& run) {
  return public_call([&] { return verify_adapters(a.state_->adapter, b.state_->adapter, run); });
}

}  // namespace reloom
