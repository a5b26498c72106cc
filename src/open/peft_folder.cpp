#include "open/peft_folder.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/adapter_tensors.h"
#include "adapters/plain_names.h"
#include "adapters/vocabulary.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/safetensors.h"
#include "containers/torch_file.h"
#include "models/tensor_names.h"
#include "open/dcp_weights.h"
#include "open/run_root.h"
#include "open/saved_model.h"

namespace reloom {
namespace {

// verl and SkyRL write an adapter beside the whole state of their actor.
std::optional<fs::path> adapter_beside(const fs::path& weights) {
  const fs::path real = fs::weakly_canonical(weights);
  const bool is_inner = real.filename() == "huggingface" || real.filename() == "dist_ckpt";
  for (const fs::path& place : {weights, is_inner ? real.parent_path() : weights}) {
    for (const std::string_view name : {"lora_adapter", "huggingface/adapter"}) {
      if (is_present(place / name / kAdapterConfigFile)) return place / name;
    }
  }
  return std::nullopt;
}

std::optional<fs::path> find_adapter(const fs::path& path, std::vector<std::string>& notes) {
  const std::optional<SavedModel> saved = find_saved_model(path);
  const bool is_adapter = saved && saved->form == SavedModel::Form::kAdapter;
  if (!is_adapter && is_present(path / kAdapterConfigFile)) return path;
  if (!saved) return std::nullopt;
  std::optional<fs::path> found = is_adapter ? saved->folder : adapter_beside(saved->folder);
  if (found && !saved->reason.empty()) {
    notes.push_back(
        printable(fmt::format("used the adapter {}, {}", found->string(), saved->reason)));
  }
  if (found) notes.insert(notes.end(), saved->notes.begin(), saved->notes.end());
  return found;
}

// The first is the one that PEFT would load. Empty if there is neither.
fs::path weights_file(const fs::path& folder) {
  for (const std::string_view name : {kAdapterWeightsFile, {"adapter_model.bin"}}) {
    if (is_present(folder / name)) return folder / name;
  }
  return {};
}

bool lacks_values(const Container& tensors) {
  return tensors.empty() || std::ranges::any_of(tensors, [](const auto& entry) {
           return volume(entry.second.shape) == 0 &&
                  entry.first.find(".experts.w3.") == std::string::npos;
         });
}

// Of the frozen model, keeps what an adapter may have trained or resized. A state that has no
// wrapped layers is the adapter alone, as PEFT would save it.
void leave_out_frozen(const Targets& targets, int64_t tokens, Container& state) {
  const auto is_wrapped = [](const auto& entry) {
    return !is_adapters_own(entry.first) && entry.first.find(kLayerWrapper) != std::string::npos;
  };
  const bool is_whole = std::ranges::any_of(state, is_wrapped);
  std::erase_if(state, [&](const auto& entry) {
    const std::string name = without_layer_wrappers(entry.first);
    if (is_adapters_own(name) || targets.saves_module(module_of(name))) return false;
    // DeepSpeed keeps a tied head even where it excludes what is frozen.
    const Dims& shape = entry.second.shape;
    if (is_embedding_name(name) || is_head_name(name)) return shape.empty() || shape[0] == tokens;
    return is_whole && !name.ends_with("bias") &&
           name.find(".modules_to_save.") == std::string::npos;
  });
}

// Under ZeRO-3 and FSDP, Trainer may leave the values only in the state that it resumes from.
std::optional<Container> read_trainers_state(const fs::path& step, const Targets& targets,
                                             Checkpoint& base) {
  std::vector<fs::path> places = {step / "pytorch_model_fsdp_0", step};
  if (const auto pointer = read_pointer(Listing(step), false))
    places.push_back(step / pointer->target);
  for (const fs::path& place : places) {
    if (!is_folder(place)) continue;
    const Listing listing(place);
    const SaveForm* form = find_save_form(listing);
    if (form == nullptr ? !listing.has(kDcpIndexFile) : !form->lack(listing).empty()) continue;
    Checkpoint state;
    state.path = place;
    std::optional<Container> tensors =
        form == nullptr ? read_dcp_of_carried(place, state) : form->read(listing, state);
    if (!tensors) continue;
    leave_out_frozen(targets, count_tokens(base.model()), *tensors);
    if (std::ranges::none_of(*tensors, is_adapters_own, &Container::value_type::first)) continue;
    base.notes.push_back(printable(fmt::format(
        "the adapter's own file has no values, so they are read from {}", place.string())));
    return tensors;
  }
  return std::nullopt;
}

}  // namespace

bool holds_peft_adapter(const fs::path& path) {
  std::vector<std::string> notes;
  return find_adapter(path, notes).has_value();
}

std::optional<FittedAdapter> read_peft_adapter(const Checkpoint& base, const fs::path& path) {
  Checkpoint noted = base;
  const std::optional<fs::path> folder = find_adapter(path, noted.notes);
  if (!folder) return std::nullopt;
  const AdapterSettings settings = read_adapter_settings(*folder);
  fs::path origin = weights_file(*folder);
  std::set<fs::path> inputs = {*folder / kAdapterConfigFile};
  Container tensors;
  if (!origin.empty()) {
    const BlobPtr blob = open_blob(*inputs.insert(origin).first);
    tensors =
        origin.extension() == ".bin" ? read_torch_state_dict(blob) : read_safetensors(blob).tensors;
  }
  if (auto state = lacks_values(tensors) ? read_trainers_state(*folder, settings.targets, noted)
                                         : std::nullopt) {
    tensors = std::move(*state);
    origin = *folder;
  }
  if (origin.empty())
    fail("{} has no {}; its save did not finish", folder->string(), kAdapterWeightsFile);
  FittedAdapter adapter =
      in_context(origin.string(), [&] { return fit_adapter(noted, settings, tensors); });
  for (const auto& [name, tensor] : tensors) {
    for (const Chunk& chunk : tensor.chunks) inputs.insert(chunk.blob->name());
  }
  adapter.folder = *folder;
  adapter.inputs = {inputs.begin(), inputs.end()};
  return adapter;
}

}  // namespace reloom
