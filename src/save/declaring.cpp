#include "save/declaring.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "checkpoint/calibration.h"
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

const StoredTensor* quantized_ending_in(const Layout& layout, std::string_view text) {
  const auto found = std::ranges::find_if(layout, [&](const StoredTensor& tensor) {
    return tensor.codec && parent_of(tensor.name).ends_with(text);
  });
  return found == layout.end() ? nullptr : &*found;
}

// transformers takes each of fp8's exceptions for an ending too, and would read codes as weights.
void check_endings(const Layout& layout, const std::vector<std::string>& plain) {
  for (const std::string& name : plain) {
    const StoredTensor* other =
        split_at_layer(name + ".") ? nullptr : quantized_ending_in(layout, name);
    if (other == nullptr) continue;
    fail(
        "transformers could not tell {}, which is quantized, from {}, which is not. Quantize both, "
        "or add the option compressed-tensors to --quant",
        parent_of(other->name), name);
  }
}

// A tied head is stored nowhere, so a carried model does not show its name.
void add_unstored_heads(const Layout& layout, ModuleList& plain) {
  const auto is_head = [](const StoredTensor& tensor) { return is_head_name(tensor.name); };
  if (std::ranges::any_of(layout, is_head)) return;
  for (const std::string_view name : head_modules()) {
    if (quantized_ending_in(layout, name) == nullptr) plain.add(name);
  }
}

CodecUsage::Group& group_of(const CodecPtr& codec, CodecUsage& usage) {
  const auto found = std::ranges::find_if(usage.groups, [&](const CodecUsage::Group& each) {
    return each.codec->decodes_like(*codec);
  });
  return found != usage.groups.end() ? *found
                                     : usage.groups.emplace_back(CodecUsage::Group{codec, {}});
}

// transformers renames the modules that fp8's settings list, but matches those of
// compressed-tensors as they are against its own names.
void add_names_in_memory(const Model& model, const Layout& layout, CodecUsage& usage,
                         ModuleList& plain) {
  std::map<size_t, const StoredTensor*> written;
  for (const StoredTensor& tensor : layout) {
    for (const Piece& piece : tensor.pieces) written.emplace(piece.parameter, &tensor);
  }
  for (const StoredTensor& held : hf_layout(model, {ExpertForm::kInMemory})) {
    const auto twin = written.find(held.pieces.front().parameter);
    if (twin == written.end() || twin->second->name == held.name) continue;
    if (const CodecPtr& codec = twin->second->codec) {
      group_of(codec, usage).modules.emplace_back(parent_of(held.name));
    } else {
      add_plain(model, held, plain);
    }
  }
}

// A matrix may lie in the module that holds a whole layer, which some loaders would leave alone.
void drop_holders(CodecUsage& usage) {
  std::set<std::string_view> holders;
  for (const CodecUsage::Group& group : usage.groups) {
    for (std::string_view module : group.modules) {
      while (!module.empty() && holders.insert(module).second) module = parent_of(module);
    }
  }
  std::erase_if(usage.plain_modules,
                [&](const std::string& name) { return holders.contains(name); });
}

// One that declares the layout's codecs, and has loaders leave all other modules alone. Null if
// there are none.
Json quantization_config(const Model& model, const Layout& layout) {
  if (std::ranges::none_of(layout, has_codec)) return nullptr;
  CodecUsage usage;
  ModuleList plain;
  for (const StoredTensor& tensor : layout) {
    if (tensor.codec) {
      group_of(tensor.codec, usage).modules.emplace_back(parent_of(tensor.name));
    } else {
      add_plain(model, tensor, plain);
    }
  }
  const std::string dialect = usage.groups.front().codec->dialect;
  if (model.is_carried()) {
    add_unstored_heads(layout, plain);
  } else if (dialect == "compressed-tensors") {
    add_names_in_memory(model, layout, usage, plain);
  }
  usage.plain_modules = std::move(plain).take();
  if (model.is_carried() || dialect != "fp8") drop_holders(usage);
  if (model.is_carried() && dialect == "fp8") check_endings(layout, usage.plain_modules);
  return declare_codecs(usage);
}

// For DeepSeek-V4: vLLM takes a missing `expert_dtype` for fp4, and transformers for fp8.
void state_expert_dtype(const Model& model, const Layout& layout, Json& config) {
  if (!states_expert_dtype(model)) return;
  for (const StoredTensor& tensor : layout) {
    const CodecPtr& codec = tensor.codec;
    if (!codec || (codec->dialect != "fp8" && codec->dialect != "deepseek-v4")) continue;
    config[kExpertDtype] = codec->name == "mxfp4" ? "fp4" : "fp8";
    if (codec->name == "mxfp4") return;
  }
}

}  // namespace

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
         std::ranges::none_of(opened.layout(), is_borrowed) &&
         checkpoint.calibration.empty() == kept_calibration(checkpoint, layout).empty();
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

}  // namespace reloom
