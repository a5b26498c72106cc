#include "live/served_encoding.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "base/json.h"
#include "codecs/dialects/modelopt_settings.h"
#include "codecs/registry.h"
#include "layouts/hf.h"
#include "models/quantization.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

constexpr std::string_view kSyncing = "syncing weights to an engine";
constexpr std::string_view kSettings = "quantization_config";

// Null if there are none.
Json settings_in(const Json& config) {
  const Json stated = with_quantization_on_top(config);
  const Json* settings = find_value(stated, kSettings);
  if (settings == nullptr || settings->empty()) return nullptr;
  // ModelOpt has two spellings.
  const Json file = modelopt_file(*settings);
  return file.is_null() ? *settings : modelopt_config(file);
}

// Engines have several names for what one config declares.
bool follows_config(const std::string& method, const Json& settings) {
  const std::string stated = optional_value<std::string>(settings, "quant_method").value_or("");
  return method.empty() || method == stated || (method == "deepseek_v4_fp8" && stated == "fp8") ||
         (method.starts_with("modelopt") && stated.starts_with("modelopt"));
}

// A layer's routed experts are all quantized or none is.
std::string_view module_of(std::string_view tensor) {
  const std::string_view experts = experts_module(tensor);
  return experts.empty() ? parent_of(tensor) : experts;
}

// As checkpoints, transformers and engines name it.
std::vector<std::string> spellings_of(const Model& model, const StoredTensor& tensor) {
  constexpr auto kFused =
      std::to_array<std::pair<std::string_view, std::string_view>>({{".q_proj", "qkv_proj"},
                                                                    {".k_proj", "qkv_proj"},
                                                                    {".v_proj", "qkv_proj"},
                                                                    {".gate_proj", "gate_up_proj"},
                                                                    {".up_proj", "gate_up_proj"}});
  const std::string_view own = parent_of(tensor.name);
  std::vector<std::string> names = {std::string(own), std::string(module_of(tensor.name))};
  for (const std::string& other : hf_spellings(model, tensor.pieces.front().parameter)) {
    names.emplace_back(module_of(other));
  }
  for (const auto& [ending, fused] : kFused) {
    if (own.ends_with(ending)) names.push_back(fmt::format("{}.{}", parent_of(own), fused));
  }
  return names;
}

using Modules = std::set<std::string, std::less<>>;

// Those with a plain matrix of their own, as a layer has its stream mixer. A config lists them for
// that matrix, and not for the projections further in.
Modules holders_in(const Model& model, const Layout& layout) {
  Modules holders;
  for (const StoredTensor& tensor : layout) {
    const size_t first = tensor.pieces.front().parameter;
    if (first != Piece::kPadding && model[first].is_matrix() && !model[first].is_projection()) {
      holders.emplace(parent_of(tensor.name));
    }
  }
  return holders;
}

std::vector<std::string> modules_around(std::string_view inner, const Modules& holders) {
  std::vector<std::string> around;
  for (auto module = parent_of(inner); !module.empty(); module = parent_of(module)) {
    if (!holders.contains(module)) around.emplace_back(module);
  }
  return around;
}

std::string_view label_of(const CodecPtr& codec) {
  if (!codec) return "not quantized";
  return codec->name;
}

}  // namespace

ServedEncoding::ServedEncoding(std::shared_ptr<const Model> model, const Json& config,
                               const std::string& method)
    : model_(std::move(model)), held_in_(model_->parameters().size()) {
  const Family& family = model_->family(kSyncing);
  Json settings = settings_in(config);
  if (settings.is_null() && !method.empty()) {
    const CodecPtr packed = packed_codec(family);
    if (!packed || packed->name != method) {
      fail(
          "it serves weights quantized with '{}', but its config does not say how. Launch it on a "
          "folder that `reloom convert --quant` wrote, and give that as any serves=",
          method);
    }
    settings = {{"quant_method", method}};
  }
  settings_ = std::make_shared<const Json>(settings);
  if (settings.is_null()) return;
  const Json stated = {{kSettings, settings}};
  const auto is_encoded = [](const CodecPtr& codec) {
    return codec->writing == Codec::Writing::kByEncoding;
  };
  if (!follows_config(method, settings) || !can_decode(stated, family) ||
      !std::ranges::all_of(declared_codecs(stated), is_encoded)) {
    fail(
        "it serves weights quantized with '{}', in a form that Reloom cannot write; launch it on a "
        "folder that `reloom convert` wrote",
        method.empty() ? optional_value<std::string>(settings, "quant_method").value_or("no name")
                       : method);
  }
  codec_ = declared_codecs(stated).front();
  follow(config);
}

void ServedEncoding::follow(const Json& config) {
  const Model& model = *model_;
  const Prescription prescription = dialect_of(*codec_).prescribe(*settings_);
  obstacle_ = prescription.obstacle;
  if (!obstacle_.empty()) return;
  scheme_ = prescription.scheme;
  if (states_expert_dtype(model) && codec_->dialect == "fp8") {
    const bool fp4 = optional_value<std::string>(config, "expert_dtype").value_or("fp4") == "fp4";
    scheme_ = fp4 ? "mxfp4:deepseek-v4" : scheme_ + ",deepseek-v4";
  }
  codec_ = codec_for(model, parse_scheme(scheme_), Json::object());
  if (codec_->needs_rows) {
    for (size_t index = 0; index < held_in_.size(); ++index) {
      if (model[index].is_expert_matrix()) held_in_[index] = codec_;
    }
    return;
  }
  const CodecPtr beside = dialect_of(*codec_).beside_experts(codec_);
  std::map<std::string, bool, std::less<>> quantized;  // By module.
  const Layout layout = hf_layout(model, {.experts = ExpertForm::kApart, .mtp = false});
  const Modules holders = holders_in(model, layout);
  for (const StoredTensor& tensor : layout) {
    const size_t first = tensor.pieces.front().parameter;
    if (first == Piece::kPadding || !model[first].is_matrix() || !model[first].is_text()) continue;
    const auto [entry, is_new] = quantized.emplace(module_of(tensor.name), false);
    if (is_new) {
      entry->second = prescription.quantizes(spellings_of(model, tensor),
                                             modules_around(entry->first, holders));
    }
    if (!model[first].is_projection()) {
      const bool is_linear = model[first].use == Use::kRouter || is_head_name(tensor.name);
      if (entry->second && is_linear && prescription.lists_all) {
        obstacle_ = fmt::format("its config quantizes {}, and --quant does not", entry->first);
      }
    } else if (entry->second) {
      for (const Piece& piece : tensor.pieces) {
        held_in_[piece.parameter] = model[first].per_expert ? codec_ : beside;
      }
    } else if (is_new) {
      exceptions_.push_back(entry->first);
    }
  }
}

bool ServedEncoding::is_written_by(const std::string& scheme) const {
  const CodecPtr written = codec_for(*model_, parse_scheme(scheme), Json::object());
  return codec_ && written->decodes_like(*codec_) && written->dialect == codec_->dialect;
}

bool ServedEncoding::is_declared_by(const Checkpoint& checkpoint) const {
  return settings_in(*checkpoint.config) == *settings_;
}

std::string ServedEncoding::difference_of(const Checkpoint& checkpoint) const {
  const bool declared = is_declared_by(checkpoint);
  if (!obstacle_.empty()) return declared ? "" : "its quantization_config is not the server's";
  for (size_t index = 0; const Parameter& parameter : checkpoint.model().parameters()) {
    const CodecPtr& stored = checkpoint.source->storage(index++).origin.codec;
    const std::optional<size_t> ours = model_->find(parameter.name);
    if (!ours || parameter.is_mtp()) continue;
    const CodecPtr& held = held_in_[*ours];
    if (!stored && !held) continue;
    if (!stored || !held || stored->name != held->name) {
      return fmt::format("{} is {} in it, and {} by the server's config", parameter.name,
                         label_of(stored), label_of(held));
    }
    if (!stored->decodes_like(*held) || (!declared && stored->dialect != held->dialect)) {
      return fmt::format("{} is in another form of {} than the server's config has", parameter.name,
                         held->name);
    }
  }
  return declared || checkpoint.calibration.empty() ? "" : "it has scales from calibration";
}

}  // namespace reloom
