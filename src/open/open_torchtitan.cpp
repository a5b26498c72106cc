#include "open/open_torchtitan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "layouts/shard.h"
#include "layouts/torchtitan.h"
#include "models/config.h"
#include "models/modules/moe.h"
#include "models/tensor_names.h"
#include "open/restoring_mtp.h"
#include "open/state_names.h"

namespace reloom {
namespace {

constexpr std::string_view kBalancingRule = "load balancing";

void require_titan_type(const StatedSettings& config, const Supplied& supplied) {
  if (supplied.carry) {
    fail("its names are torchtitan's, which no other loader knows, so it cannot be carried");
  }
  const auto type = optional_value<std::string>(config.values, "model_type").value_or("");
  if (is_torchtitan_type(type)) return;
  const std::vector<std::string_view> known = torchtitan_types();
  fail(
      "its names are torchtitan's, and {} gives the model_type '{}'. Reloom knows torchtitan's "
      "names for {}. For another model, let torchtitan export it, with last_save_in_hf",
      config.origin, printable(type), fmt::join(known, ", "));
}

bool is_zero_vector(const ContainerTensor& tensor, int64_t length) {
  if (tensor.shape != Dims{length}) return false;
  return std::ranges::all_of(tensor.chunks, [&](const Chunk& chunk) {
    const Payload payload = locate_payload(chunk, tensor.dtype);
    if (payload.strides[0] > 1) return false;
    std::vector<std::byte> bytes(
        static_cast<size_t>(byte_extent(tensor.dtype, chunk.box.shape, payload.strides)));
    chunk.blob->read(payload.offset, bytes);
    return std::ranges::all_of(bytes, [](std::byte each) { return each == std::byte{0}; });
  });
}

// torchtitan can balance any model's experts with a bias on their scores, which then chooses them.
// Its own export drops that bias where transformers has no place for it, and so changes the model.
void set_aside_unplaced_biases(const Model& model, const Layout& layout, const Supplied& supplied,
                               Container& container, Checkpoint& checkpoint) {
  std::set<std::string_view> placed;
  for (const StoredTensor& tensor : layout) placed.insert(tensor.name);
  bool changes_routing = false;
  const auto count = std::erase_if(container, [&](const Container::value_type& entry) {
    const std::string& name = entry.first;
    if (!name.ends_with(".expert_bias") && !name.ends_with(".expert_bias_E")) return false;
    if (placed.contains(name) || model.settings()[kExperts] == 0) return false;
    // A layer that looks its experts up never reads it.
    const bool unused =
        placed.contains(fmt::format("{}.feed_forward.router.tid2eid", layer_of(name)));
    if (unused || is_zero_vector(entry.second, model.settings()[kExperts])) return true;
    if (supplied.prefer != Prefer::kConfig) {
      fail(
          "it was trained with a bias that balances the experts ({}), which {} has no place for. "
          "Without that, some tokens go to other experts. To leave it out, as torchtitan's own "
          "export does, pass --prefer config",
          printable(name), model.model_type());
    }
    return changes_routing = true;
  });
  if (count > 0) checkpoint.set_aside[std::string(kBalancingRule)] += static_cast<int64_t>(count);
  if (changes_routing) {
    checkpoint.notes.emplace_back(
        "warning: the bias that balanced the experts is left out, so some tokens go to others");
  }
}

// Some versions save these buffers, which the model works out for itself.
void set_aside_buffers(Container& container, Checkpoint& checkpoint) {
  if (container.erase("freqs_cis") > 0) ++checkpoint.set_aside["rotary frequencies"];
  const auto count = std::erase_if(container, [](const Container::value_type& entry) {
    return entry.first.ends_with(".tokens_per_expert");
  });
  if (count > 0) checkpoint.set_aside[std::string(kBalancingRule)] += static_cast<int64_t>(count);
}

void refuse_titan_lora(const Container& container) {
  for (const auto& [name, tensor] : container) {
    if (name.find(".lora_a.") == std::string::npos) continue;
    fail("it holds a LoRA that is not merged, such as {}, and nothing here states its alpha",
         printable(name));
  }
}

}  // namespace

bool is_torchtitan_state(const Container& container) {
  return has_torchtitan_names([&](std::string_view wanted) {
    const std::string_view ending = wanted.substr(wanted.rfind('.', wanted.rfind('.') - 1) + 1);
    return std::ranges::any_of(container, [&](const Container::value_type& entry) {
      return entry.first.ends_with(ending) && unwrapped_name(entry.first) == wanted;
    });
  });
}

void bind_torchtitan(const StatedSettings& config, Container container, const Supplied& supplied,
                     Checkpoint& checkpoint) {
  checkpoint.layout = "torchtitan";
  in_context(checkpoint.path.string(), [&] {
    require_titan_type(config, supplied);
    remove_wrappers(container, checkpoint);
    refuse_titan_lora(container);
  });
  set_aside_buffers(container, checkpoint);
  const HasTensor has = [&](std::string_view name) { return container.contains(name); };
  const auto model = in_context(config.origin, [&] {
    return std::make_shared<const Model>(with_torchtitan_parts(read_config(config.values), has));
  });
  Layout layout;
  in_context(checkpoint.path.string(), [&] {
    layout = torchtitan_layout(*model, has);
    set_aside_unplaced_biases(*model, layout, supplied, container, checkpoint);
  });
  bind_checkpoint(checkpoint, model, config.values, layout, std::move(container),
                  supplied.tolerant);
  share_vocabulary_with_mtp(checkpoint, {}, supplied);
}

}  // namespace reloom
