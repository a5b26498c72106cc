#include "open/open_lone_adapter.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "adapters/plain_bytes.h"
#include "adapters/settings.h"
#include "adapters/tying.h"
#include "base/json.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"
#include "layouts/hf.h"
#include "layouts/mtp.h"
#include "models/carried.h"
#include "models/config.h"
#include "models/tensor_names.h"
#include "open/adapter_files.h"
#include "open/carrying.h"
#include "open/heads.h"
#include "open/open_adapter.h"
#include "open/opening.h"

namespace reloom {
namespace {

class AbsentValues final : public Blob {
 public:
  using Blob::Blob;

 private:
  void read_checked(int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    fail("this needs the base's own {}. Merge the adapter with --lora", name());
  }
};

// The model that a config describes, with no values.
Checkpoint outline_of(const StatedSettings& config, const fs::path& folder) {
  const auto model = in_context(config.origin, [&] {
    return std::make_shared<const Model>(
        with_declared_mtp(read_config(config.values), config.values));
  });
  Layout layout = hf_layout(*model, {ExpertForm::kInMemory});
  Container container;
  for (const StoredTensor& tensor : layout) {
    const bool counts = (*model)[tensor.pieces.front().parameter].use == Use::kIndices;
    const DType dtype = counts ? DType::kI64 : DType::kF32;
    const Dims shape = tensor.declared.value_or(tensor.shape);
    const int64_t size = checked_mul(volume(shape), size_of(dtype));
    container[tensor.name] = {
        dtype,
        shape,
        {{Box::whole(shape), std::make_shared<AbsentValues>(tensor.name, size), 0, size}}};
  }
  Checkpoint outline;
  outline.path = folder.empty() ? fs::path(config.origin) : folder;
  outline.layout = "hf";
  outline.config = std::make_shared<Json>(write_config(model->settings(), config.values));
  outline.source = std::make_shared<Source>(model, std::move(layout), std::move(container));
  outline.inputs.push_back(fs::absolute(config.origin));
  add_companions({&folder, 1}, outline);
  return outline;
}

std::optional<Checkpoint> weights_in(const fs::path& folder, bool carry) {
  if (folder.empty() || !has_fetched_weights(folder)) return std::nullopt;
  Supplied itself;
  itself.folder = folder;
  itself.carry = carry;
  return open_safetensors_folder(folder, itself, true);
}

Checkpoint open_base(const StatedSettings& config, const Supplied& supplied) {
  const std::string reason = reason_to_carry(config, supplied);
  if (reason.empty()) return outline_of(config, supplied.folder);
  std::optional<Checkpoint> base = weights_in(supplied.folder, supplied.carry);
  if (!base) {
    fail(
        "the model of {} is carried, {}, so only its weights show its tensors' names and shapes. "
        "Give a folder that has them with --config",
        config.origin, reason);
  }
  return std::move(*base);
}

// They are opened at most once. A release that is carried for its quantization has other names.
std::function<std::optional<Checkpoint>()> weights_on_demand(const Supplied& supplied,
                                                             bool carried) {
  struct Opened {
    std::once_flag once;
    std::optional<Checkpoint> weights;
  };
  return [opened = std::make_shared<Opened>(), folder = supplied.folder, carry = supplied.carry,
          carried] {
    std::call_once(opened->once, [&] {
      opened->weights = weights_in(folder, carry);
      if (opened->weights && opened->weights->model().is_carried() != carried) {
        opened->weights.reset();
      }
    });
    return opened->weights;
  };
}

// A carried model's config need not say so, but then it saves no head.
bool has_tied_head(const Checkpoint& base) {
  const Model& model = base.model();
  if (!model.is_carried()) return model.is_tied();
  const Json* classes = find_value(*base.config, "architectures");
  const std::string name = classes == nullptr ? "ForCausalLM" : json_brief(*classes);
  const bool predicts = name.find("LM") != std::string::npos ||
                        name.find("ForConditionalGeneration") != std::string::npos;
  return predicts &&
         declares_tie(*base.config)
             .value_or(std::ranges::none_of(model.parameters(), is_head_name, &Parameter::name));
}

// A name that PEFT can load the base by, if there is one.
void name_base(const fs::path& given, const Supplied& supplied, LoneAdapter& adapter) {
  if (!fs::exists(given)) {
    const std::string id = given.string();
    const size_t at = id.find('@');
    adapter.base_name = id.substr(0, at);
    if (at != std::string::npos) adapter.base_revision = id.substr(at + 1);
    return;
  }
  const auto stated = [&](std::string_view key) {
    return optional_value<std::string>(*adapter.config, key).value_or("");
  };
  if (supplied.folder.empty() || !has_fetched_weights(supplied.folder)) {
    adapter.base_name = stated("base_model_name_or_path");
    adapter.base_revision = stated("revision");
  }
  if (adapter.base_name.empty()) {
    adapter.base_name = fs::canonical(supplied.folder.empty() ? given : supplied.folder).string();
  }
}

void take_own_companions(LoneAdapter& adapter) {
  Checkpoint& base = adapter.fitted.base;
  Checkpoint merged = base;
  take_adapters_tokenizer(adapter.fitted.folder, merged);
  base.inputs = merged.inputs;
  for (const auto& [name, blob] : merged.companions) {
    const auto bases = base.companions.find(name);
    if (bases == base.companions.end() || bases->second != blob) adapter.companions[name] = blob;
  }
}

void take_value_head(LoneAdapter& adapter) {
  const Container head = value_head_of(adapter.fitted.folder, adapter.fitted.base);
  if (head.empty()) return;
  const fs::path file = head.begin()->second.chunks.front().blob->name();
  adapter.companions[file.filename()] = open_blob(file);
  adapter.fitted.inputs.push_back(file);
  adapter.value_head = with_plain_bytes(head);
}

[[noreturn]] void fail_model(const fs::path& path) {
  fail(
      "{} holds a model, and no adapter. peft is a layout for adapters, and for a model vllm or "
      "sglang is a layout for tensors in memory; to serve from disk, save as hf",
      path.string());
}

bool holds_model(const fs::path& folder) {
  if (is_present(folder / kConfigFile)) return true;
  try {
    open_checkpoint(folder, {}, std::nullopt);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

LoneAdapter open_lone_adapter(const fs::path& path, const OpenOptions& options) {
  const fs::path folder = resolve_path_or_hub_id(path, options, false);
  if (is_folder(folder) && !holds_adapter(folder) && holds_model(folder)) fail_model(path);
  if (options.lora) {
    fail("--lora merges an adapter into a model, and {} is taken by itself", path.string());
  }
  const Supplied supplied = read_supplied(options);
  if (!options.config || !supplied.config) {
    fail("an adapter does not describe its model; give the base's folder or hub id with --config");
  }
  Checkpoint base = open_base(*supplied.config, supplied);
  base.notes.clear();
  LoneAdapter adapter;
  adapter.path = path;
  adapter.fitted = open_adapter(base, folder);
  // That one is about a merged model.
  std::erase(adapter.fitted.base.notes, kUntiedNote);
  adapter.unadapted = base.source->shared_model();
  adapter.base_is_tied = has_tied_head(base);
  const fs::path file = adapter.fitted.folder / kAdapterConfigFile;
  adapter.config =
      std::make_shared<Json>(is_present(file) ? read_json_object(file) : Json::object());
  adapter.base_weights = weights_on_demand(supplied, base.model().is_carried());
  name_base(*options.config, supplied, adapter);
  take_own_companions(adapter);
  take_value_head(adapter);
  return adapter;
}

bool names_adapter(const fs::path& path, const OpenOptions& options) {
  try {
    const fs::path folder = resolve_path_or_hub_id(path, options, false);
    return is_folder(folder) && holds_adapter(folder);
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace reloom
