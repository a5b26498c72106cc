#include "live/serving.h"

#include <algorithm>
#include <set>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "codecs/codec.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/modules/attention.h"
#include "models/modules/decoder.h"
#include "models/modules/latent_attention.h"
#include "models/modules/mlp.h"
#include "models/modules/moe.h"
#include "models/quantization.h"

namespace reloom {
namespace {

constexpr std::string_view kSyncing = "syncing weights to an engine";

void require_released_names(const Source& source, const fs::path& folder, std::string_view remedy) {
  const Model& model = source.model();
  std::set<std::string> released;
  for (const ExpertForm form : {ExpertForm::kSaved, ExpertForm::kPacked}) {
    for (const StoredTensor& tensor : hf_layout(model, {form})) released.insert(tensor.name);
  }
  for (const StoredTensor& tensor : source.layout()) {
    if (tensor.replica || released.contains(tensor.name)) continue;
    if (tensor.pieces.front().parameter == model.embedding()) {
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

std::string method_in(const Json& config) {
  const Json* settings = find_value(config, "quantization_config");
  if (settings == nullptr || settings->empty()) return "";
  return optional_value<std::string>(*settings, "quant_method").value_or("an unnamed method");
}

}  // namespace

Offer::Offer(std::shared_ptr<const Model> model, const std::string& quant)
    : model_(std::move(model)) {
  const Family& family = model_->family(kSyncing);
  if (quant.empty()) return;
  codec_ = packed_codec(model_->family(kSyncing));
  if (!codec_ || codec_->name != quant) {
    fail("quant='{}' is not for {}, whose engines load no such experts", quant, family.model_type);
  }
  for (const StoredTensor& tensor : hf_layout(*model_, {ExpertForm::kPacked})) {
    if (tensor.codec) tensor.check_codec();
  }
}

Offer Offer::of_checkpoint(const Checkpoint& checkpoint, bool decoded, const std::string& quant) {
  Offer offer(checkpoint.source->shared_model(), quant);
  if (!decoded && quant.empty()) offer.take_stored_codec(*checkpoint.source);
  return offer;
}

Offer Offer::of_folder(const Checkpoint& checkpoint, const fs::path& folder) {
  Offer offer(checkpoint.source->shared_model(), "");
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
  offer.take_stored_codec(*checkpoint.source);
  require_released_names(*checkpoint.source, folder, remedy);
  require_no_other_tensors(*checkpoint.source, folder, remedy);
  return offer;
}

void Offer::take_stored_codec(const Source& source) {
  const CodecPtr packed = packed_codec(model_->family(kSyncing));
  bool has_plain_experts = false;
  for (size_t index = 0; index < model_->parameters().size(); ++index) {
    const bool is_expert = (*model_)[index].is_expert_matrix();
    const CodecPtr& codec = source.storage(index).origin.codec;
    if (!codec) {
      has_plain_experts |= is_expert;
    } else if (is_expert && packed && codec->decodes_like(*packed)) {
      codec_ = packed;
    } else {
      fail("{} cannot be synced; {}, for a server of unquantized ones", codec->label,
           how_to_decode());
    }
  }
  if (codec_ && has_plain_experts) {
    fail("only some experts are MXFP4, and no engine loads a mix; decode to bf16");
  }
}

std::string_view Offer::how_to_decode() const {
  return from_disk_ ? "convert the folder with --dtype bf16" : "pass dtype='bf16'";
}

std::string Offer::quantization() const { return codec_ ? codec_->name : ""; }

bool Offer::has_whole_layer_experts() const {
  const ExpertRows* rows = model_->family(kSyncing).find(ExpertForm::kSaved);
  const auto is_of_one = [](const Place& place) {
    return place.names.find("{}") != std::string_view::npos;
  };
  return rows != nullptr && std::ranges::none_of(rows->places, is_of_one);
}

bool Offer::has_low_rank_queries() const { return model_->settings()[kQueryRank] > 0; }

std::map<std::string, Offer::Planes> Offer::packed_tensors() const {
  std::map<std::string, Planes> packed;
  if (!codec_) return packed;
  std::map<size_t, std::string> plain;  // By their first parameter.
  for (const StoredTensor& tensor : hf_layout(*model_))
    plain[tensor.pieces.front().parameter] = tensor.name;
  for (const StoredTensor& tensor : hf_layout(*model_, {ExpertForm::kPacked})) {
    if (!tensor.codec) continue;
    Planes& planes = packed[plain.at(tensor.pieces.front().parameter)];
    for (std::string& key : tensor.keys())
      planes.emplace_back(std::move(key), tensor.codec->plane_shape(planes.size(), tensor.shape));
  }
  return packed;
}

void Offer::require_served(Json config, const std::string& model_type, std::string method) const {
  const Family& ours = model_->family(kSyncing);
  const auto stated = optional_value<std::string>(config, "model_type").value_or("");
  for (const std::string& type : {model_type.empty() ? stated : model_type, stated}) {
    // One class may go by two types.
    const Family* theirs = find_family(type);
    if (theirs == nullptr || theirs->class_name != ours.class_name) {
      fail("it serves a '{}' model, but the weights are '{}'", type, ours.model_type);
    }
  }
  if (method.empty()) method = method_in(config);
  config.erase("quantization_config");
  std::vector<std::string> differences;
  for (const auto& [setting, there, here] :
       compare_settings(read_config(config), model_->settings())) {
    differences.push_back(fmt::format("{} is {} there and {} here", setting, there, here));
  }
  if (!differences.empty()) {
    fail("it serves another model: {}. Launch it with these weights' config",
         join(differences, ", "));
  }
  if (method == quantization()) return;
  if (method == "mxfp4") {
    fail(
        "it serves MXFP4 experts, and would drop unquantized ones while reporting success. Launch "
        "it on a bf16 copy: reloom convert MODEL COPY --to hf --dtype bf16. Or quantize what is "
        "sent, with quant='mxfp4'");
  }
  if (!method.empty()) {
    fail("it serves weights quantized with '{}'; launch it on a bf16 copy", method);
  }
  fail("it serves unquantized experts, and would drop MXFP4 ones; {}", how_to_decode());
}

void Offer::require_vllm_settings() const {
  constexpr double kReleasedEps = 1e-5;
  constexpr double kReleasedLimit = 7;
  const Settings& settings = model_->settings();
  if (!settings[kSinks] || !settings[kClamped]) return;
  Settings built_in = settings;
  built_in.set(kNormEps, kReleasedEps);
  built_in.set(kSwiGluLimit, kReleasedLimit);
  PerLayer types;
  for (int layer = 0; layer < model_->layers(); ++layer)
    types.push_back(layer % 2 == 0 ? kSlidingAttention : kFullAttention);
  built_in.set(kLayerTypes, types);
  built_in.foreign.erase("swiglu_alpha");
  for (const auto& [setting, ours, theirs] : compare_settings(settings, built_in)) {
    fail("vLLM's GPT-OSS ignores {}, and would not use this model's {}", setting, ours);
  }
}

}  // namespace reloom
