#include "live/serving.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "codecs/codec.h"
#include "codecs/dialect.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "models/carried.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/engine_settings.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"
#include "models/quantization.h"

namespace reloom {
namespace {

constexpr std::string_view kSyncing = "syncing weights to an engine";

Layout served_layout(const Model& model) { return hf_layout(model, {.mtp = false}); }

void require_released_names(const Source& source, const fs::path& folder, std::string_view remedy) {
  const Model& model = source.model();
  std::set<std::pair<std::string, bool>> released;  // With whether it is transposed.
  for (const ExpertForm form : {ExpertForm::kSaved, ExpertForm::kPacked, ExpertForm::kApart}) {
    // A family with packed experts has them apart only as llm-compressor leaves them.
    if (form == ExpertForm::kApart && packed_codec(model.family(kSyncing))) continue;
    for (const StoredTensor& tensor : hf_layout(model, {form})) {
      released.emplace(tensor.name, tensor.pieces.front().transposed());
    }
  }
  for (const StoredTensor& tensor : source.layout()) {
    // A server's own model skips multi-token prediction under any name.
    const size_t first = tensor.pieces.front().parameter;
    if (tensor.replica || first == Piece::kPadding || model[first].is_mtp()) continue;
    const bool transposed = tensor.pieces.front().transposed();
    if (released.contains({tensor.name, transposed})) continue;
    if (released.contains({tensor.name, !transposed})) {
      fail("{} holds '{}' the other way round from what engines load; use update", folder.string(),
           tensor.name);
    }
    if (first == model.embedding()) {
      fail("{} holds its tied embedding only as {}; {}", folder.string(), tensor.name, remedy);
    }
    fail("{} holds '{}', a name that engines may drop silently; {}", folder.string(), tensor.name,
         remedy);
  }
}

// With no index to go by, engines load every file, and the last copy of a tensor wins.
void require_no_other_tensors(const Source& source, const fs::path& folder,
                              std::string_view remedy) {
  if (is_present(folder / kIndexFile)) return;
  std::set<std::string> seen;
  for (const std::string& file : list_folder(folder)) {
    if (!file.ends_with(".safetensors")) continue;
    for (const auto& [name, tensor] : read_safetensors(open_blob(folder / file)).tensors) {
      if (source.container().contains(name) && !seen.insert(name).second) {
        fail("{} holds '{}', and so does another file; {}", (folder / file).string(), name, remedy);
      }
    }
  }
}

void require_built_in(Engine engine, std::string_view name, const Model& model) {
  for (const auto& [setting, ours, theirs] : ignored_by(engine, model.settings())) {
    fail("{}'s {} ignores {}, and would not use this model's {}", name,
         model.family(kSyncing).class_name, setting, ours);
  }
}

}  // namespace

Offer::Offer(std::shared_ptr<const Model> model) : model_(std::move(model)) {
  std::ignore = model_->family(kSyncing);
}

Offer Offer::of_checkpoint(const Checkpoint& checkpoint) {
  Offer offer(checkpoint.source->shared_model());
  offer.checkpoint_ = std::make_shared<const Checkpoint>(checkpoint);
  return offer;
}

Offer Offer::of_folder(const Checkpoint& checkpoint, const fs::path& folder) {
  Offer offer = of_checkpoint(checkpoint);
  offer.from_disk_ = true;
  const std::string remedy =
      fmt::format("write a copy with: reloom convert {} COPY --to hf", folder.string());
  const auto is_weights = [](const std::string& name) { return name.ends_with(".safetensors"); };
  if (checkpoint.layout != "hf" || std::ranges::none_of(list_folder(folder), is_weights)) {
    fail("{} is not a Hugging Face folder of safetensors files; {}", folder.string(), remedy);
  }
  if (!fs::equivalent(checkpoint.path, folder)) {
    fail("engines would not load the weights at {}; pass that folder", checkpoint.path.string());
  }
  require_released_names(*checkpoint.source, folder, remedy);
  require_no_other_tensors(*checkpoint.source, folder, remedy);
  return offer;
}

Offer Offer::to(const Json& config, const Server& server) const {
  require_model(config, server.model_type);
  const ServedEncoding served(model_, config, server.method);
  Offer offer = *this;
  offer.codec_ = served.codec();
  if (!from_disk_) {
    offer.choose_target(served, server);
  } else if (const std::string why = served.difference_of(*checkpoint_); !why.empty()) {
    fail("it would drop or misread this folder's tensors: {}. Use update, which encodes them", why);
  }
  return offer;
}

void Offer::choose_target(const ServedEncoding& served, const Server& server) {
  const bool asked = !server.quant.empty();
  if (asked && !served.is_written_by(server.quant)) {
    fail("it serves {} weights, and would drop those of quant='{}'; leave that out",
         codec_ ? fmt::format("{}'s {}", codec_->dialect, codec_->name) : "unquantized",
         server.quant);
  }
  if (!codec_) return;
  if (server.release != nullptr && !asked) {
    if (const std::string why = served.difference_of(*server.release); !why.empty()) {
      fail("serves= is not what it serves: {}", why);
    }
    const fs::path& path = server.release->path;
    require_released_names(*server.release->source, path, "pass only its config.json as serves=");
    quant_.clear();
    return;
  }
  std::string obstacle = served.obstacle();
  if (obstacle.empty() && server.launched != nullptr) {
    obstacle = served.difference_of(*server.launched);
    if (!obstacle.empty())
      obstacle = fmt::format("its folder departs from its config: {}", obstacle);
    if (!server.launched->calibration.empty()) obstacle = Prescription::kCalibrated;
  }
  if (obstacle.empty()) {
    quant_ = asked ? server.quant : served.scheme();
    quant_except_ = served.exceptions();
  } else if (!asked && checkpoint_ && !checkpoint_->unmerged && checkpoint_->layout == "hf" &&
             served.is_declared_by(*checkpoint_)) {
    quant_ = "keep";
  } else {
    fail(
        "its {} weights cannot be made from a config alone, since {}. Pass the folder that it was "
        "launched on as serves=, without quant=",
        codec_->name, obstacle);
  }
}

bool Offer::packs_experts() const { return codec_ && codec_->needs_rows; }

bool Offer::has_experts() const {
  return std::ranges::any_of(model_->parameters(), &Parameter::is_expert_matrix);
}

bool Offer::has_interleaved_experts() const {
  const ExpertRows* rows = model_->family(kSyncing).find(ExpertForm::kSaved);
  return rows != nullptr && std::ranges::any_of(rows->places, &Place::alternating);
}

bool Offer::breaks_vllm_reload() const { return reloom::breaks_vllm_reload(model_->settings()); }

std::vector<std::vector<std::string>> Offer::joined_tensors() const {
  std::map<size_t, std::string> names;
  for (const StoredTensor& tensor : served_layout(*model_)) {
    names[tensor.pieces.front().parameter] = tensor.name;
  }
  std::vector<std::vector<std::string>> groups;
  for (const auto& [first, second] : joined_by_sglang(*model_)) {
    groups.push_back({names.at(first), names.at(second)});
  }
  return groups;
}

void Offer::require_model(Json config, const std::string& model_type) const {
  const Family& ours = model_->family(kSyncing);
  if (has_score_head(model_->settings())) {
    fail("the weights have a score head, {}, and only language models are synced",
         score_head(model_->settings()).module());
  }
  const auto stated = optional_value<std::string>(config, "model_type").value_or("");
  for (const std::string& type : {model_type.empty() ? stated : model_type, stated}) {
    // One class may go by two types.
    const Family* theirs = find_family(type);
    if (theirs == nullptr || theirs->class_name != ours.class_name) {
      fail("it serves a '{}' model, but the weights are '{}'", type, ours.model_type);
    }
  }
  config.erase("quantization_config");
  if (find_value(config, "text_config") != nullptr) {
    config["text_config"].erase("quantization_config");
  }
  // A server keeps the towers that are not sent.
  Settings served = read_config(config);
  served.set(kTextAlone, model_->settings()[kTextAlone]);
  std::vector<std::string> differences;
  for (const auto& [setting, there, here] : compare_settings(served, model_->settings())) {
    differences.push_back(fmt::format("{} is {} there and {} here", setting, there, here));
  }
  if (!differences.empty()) {
    fail("it serves another model: {}. Launch it with these weights' config",
         join(differences, ", "));
  }
}

void Offer::require_vllm_settings() const { require_built_in(Engine::kVllm, "vLLM", *model_); }

void Offer::require_sglang_settings(bool fused_fp8_attention) const {
  const std::string_view fault = sglang_fault(*model_, {from_disk_, fused_fp8_attention});
  if (!fault.empty()) fail("{}", fault);
  require_built_in(Engine::kSglang, "SGLang", *model_);
}

}  // namespace reloom
