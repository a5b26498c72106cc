#include "save/declaring.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "codecs/registry.h"
#include "layouts/hf.h"
#include "models/carried.h"
#include "models/quantization.h"
#include "models/tensor_names.h"
#include "open/borrowing.h"

namespace reloom {
namespace {

constexpr std::string_view kExpertDtype = "expert_dtype";

bool has_codec(const StoredTensor& tensor) { return tensor.codec != nullptr; }

// Their settings say nothing that the tensors do not, and releases' lists of modules are often
// stale.
bool is_restated(const Checkpoint& checkpoint, const Layout& layout) {
  return !checkpoint.model().is_carried() && checkpoint.calibration.empty() &&
         std::ranges::all_of(layout, [](const StoredTensor& tensor) {
           const CodecPtr& codec = tensor.codec;
           return !codec || codec->needs_rows ||
                  (codec->dialect == "fp8" && codec->name == "fp8-block");
         });
}

// Each once, in the order that they came.
class ModuleList {
 public:
  void add(std::string_view name) {
    if (!name.empty() && known_.emplace(name).second) names_.emplace_back(name);
  }
  std::vector<std::string> take() && { return std::move(names_); }

 private:
  std::set<std::string> known_;
  std::vector<std::string> names_;
};

void add_plain(const Model& model, const StoredTensor& tensor, ModuleList& plain) {
  const size_t first = tensor.pieces.front().parameter;
  if (first == Piece::kPadding) return;
  const Parameter& parameter = model[first];
  if (model.is_carried()) {
    const bool linear = parameter.shape.size() == 2 && tensor.name.ends_with(".weight");
    if (!linear && (parameter.shape.size() < 2 || experts_module(tensor.name).empty())) return;
  } else if (!parameter.is_matrix()) {
    return;
  } else if (first == model.embedding()) {
    if (model.is_tied()) plain.add("lm_head");  // A tied head is a linear module too.
    return;
  }
  plain.add(parent_of(tensor.name));
  // transformers holds a layer's experts in one module.
  plain.add(experts_module(tensor.name));
}

std::vector<std::string> plain_modules(const Model& model, const Layout& layout,
                                       const Codec& used) {
  ModuleList plain;
  std::set<size_t> quantized;
  for (const StoredTensor& tensor : layout) {
    if (!tensor.codec) add_plain(model, tensor, plain);
    if (!tensor.codec) continue;
    for (const Piece& piece : tensor.pieces) quantized.insert(piece.parameter);
  }
  if (model.is_carried()) {
    const auto is_head = [](const StoredTensor& tensor) { return is_head_name(tensor.name); };
    if (std::ranges::none_of(layout, is_head)) {
      for (const std::string_view name : head_modules()) plain.add(name);
    }
  } else if (used.dialect != "fp8") {
    // transformers renames the modules that fp8's settings list, but takes others' as they are.
    for (const StoredTensor& tensor : hf_layout(model, {ExpertForm::kInMemory})) {
      if (!quantized.contains(tensor.pieces.front().parameter)) add_plain(model, tensor, plain);
    }
  }
  return std::move(plain).take();
}

}  // namespace

Json quantization_config(const Model& model, const Layout& layout) {
  if (std::ranges::none_of(layout, has_codec)) return nullptr;
  CodecUsage usage;
  for (const StoredTensor& tensor : layout) {
    if (!tensor.codec) continue;
    auto group = std::ranges::find_if(usage.groups, [&](const CodecUsage::Group& each) {
      return each.codec->decodes_like(*tensor.codec);
    });
    if (group == usage.groups.end()) group = usage.groups.insert(group, {tensor.codec, {}});
    group->modules.emplace_back(parent_of(tensor.name));
  }
  usage.plain_modules = plain_modules(model, layout, *usage.groups.front().codec);
  return declare_codecs(usage);
}

bool keeps_quantization(const Checkpoint& checkpoint, const Layout& layout) {
  const Source& source = *checkpoint.source;
  const Source& opened = checkpoint.unmerged ? *checkpoint.unmerged : source;
  // Planes that Reloom cannot decode move as they are.
  if (std::ranges::none_of(opened.layout(), has_codec)) {
    return source.model().is_carried() && std::ranges::none_of(layout, has_codec);
  }
  const auto is_kept = [&](const StoredTensor& tensor) {
    return (!tensor.codec || tensor.codec->applies_to(tensor.name)) &&
           std::ranges::all_of(tensor.pieces, [&](const Piece& piece) {
             return piece.parameter == Piece::kPadding ||
                    source.storage(piece.parameter).origin.codec == tensor.codec;
           });
  };
  const auto is_known = [&](const Parameter& each) {
    return opened.model().find(each.name).has_value();
  };
  return std::ranges::all_of(layout, is_kept) && std::ranges::any_of(layout, has_codec) &&
         std::ranges::all_of(source.model().parameters(), is_known) &&
         std::ranges::none_of(opened.layout(), is_borrowed);
}

void declare_quantization(const Checkpoint& checkpoint, const Layout& layout, Json& config) {
  const Model& model = checkpoint.model();
  if (!keeps_quantization(checkpoint, layout) || is_restated(checkpoint, layout)) {
    erase_quantization(config);
    if (states_expert_dtype(model)) config.erase(kExpertDtype);
    if (Json settings = quantization_config(model, layout); !settings.is_null()) {
      config["quantization_config"] = std::move(settings);
    }
  }
  state_expert_dtype(model, layout, config);
}

void state_expert_dtype(const Model& model, const Layout& layout, Json& config) {
  if (!states_expert_dtype(model)) return;
  for (const StoredTensor& tensor : layout) {
    const CodecPtr& codec = tensor.codec;
    if (!codec || (codec->dialect != "fp8" && codec->dialect != "deepseek-v4")) continue;
    config[kExpertDtype] = codec->name == "mxfp4" ? "fp4" : "fp8";
    if (codec->name == "mxfp4") return;
  }
}

}  // namespace reloom
