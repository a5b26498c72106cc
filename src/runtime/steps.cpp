#include "runtime/steps.h"

#include <algorithm>
#include <array>

#include "models/family.h"
#include "models/modules/activation.h"
#include "models/modules/attention_gate.h"
#include "models/modules/centred_norms.h"
#include "models/modules/clipped_towers.h"
#include "models/modules/compressed_attention.h"
#include "models/modules/delta_net.h"
#include "models/modules/hash_router.h"
#include "models/modules/hyper_connections.h"
#include "models/modules/latent_attention.h"
#include "models/modules/latent_experts.h"
#include "models/modules/layer_inputs.h"
#include "models/modules/mamba.h"
#include "models/modules/moon_vision.h"
#include "models/modules/mtp.h"
#include "models/modules/multimodal_rope.h"
#include "models/modules/multipliers.h"
#include "models/modules/no_positions.h"
#include "models/modules/qwen_vision.h"
#include "models/modules/rope.h"
#include "models/modules/sandwich_norms.h"
#include "models/modules/shared_gate.h"
#include "models/modules/side_by_side.h"
#include "models/modules/siglip.h"
#include "models/modules/two_layer_types.h"
#include "runtime/attention.h"
#include "runtime/compressed_attention.h"
#include "runtime/delta_net.h"
#include "runtime/hyper_stream.h"
#include "runtime/latent_attention.h"
#include "runtime/layer_input_stream.h"
#include "runtime/mamba.h"
#include "runtime/mlp.h"
#include "runtime/stream.h"

namespace reloom {
namespace {

template <typename Base, typename Own>
std::unique_ptr<Base> construct(const PassContext& pass) {
  return std::make_unique<Own>(pass);
}

struct Computed {
  const Module& (*module)();
  std::unique_ptr<Step> (*step)(const PassContext& pass) = nullptr;
  // For a module that changes what passes from layer to layer.
  std::unique_ptr<Stream> (*stream)(const PassContext& pass) = nullptr;
};

constexpr auto kComputed = std::to_array<Computed>({
    {modules::activation},
    {modules::attention, construct<Step, Attention>},
    {modules::attention_gate},
    {modules::attention_streams},
    {modules::centred_norms},
    {modules::clipped_audio},
    {modules::clipped_vision},
    {modules::compressed_attention, construct<Step, CompressedAttention>},
    {modules::decoder},
    {modules::deepstack},
    {modules::delta_net, construct<Step, DeltaNet>},
    {modules::gemma3_provider},
    {modules::gemma4_provider},
    {modules::hash_router},
    {modules::hyper_connections, nullptr, construct<Stream, HyperStream>},
    {modules::indexer},
    {modules::latent_attention, construct<Step, LatentAttention>},
    {modules::latent_experts},
    {modules::layer_embeddings},
    {modules::layer_inputs, nullptr, construct<Stream, LayerInputStream>},
    {modules::mamba, construct<Step, Mamba>},
    {modules::mimo_provider},
    {modules::mlp, construct<Step, Mlp>},
    {modules::mlp_streams},
    {modules::moe, construct<Step, Mlp>},
    {modules::moon_vision},
    {modules::mtp},
    {modules::multipliers},
    {modules::no_positions},
    {modules::multimodal_rope},
    {modules::qwen_vision},
    {modules::rope},
    {modules::sandwich_norms},
    {modules::shared_gate},
    {modules::side_by_side},
    {modules::siglip},
    {modules::sliding_rope},
});

const Computed* find_computed(const Module& module) {
  const auto* found =
      std::ranges::find(kComputed, &module, [](const Computed& each) { return &each.module(); });
  return found == kComputed.end() ? nullptr : found;
}

}  // namespace

bool has_forward_pass(const Module& module) { return find_computed(module) != nullptr; }

std::unique_ptr<Step> make_step(const Module& module, const PassContext& pass) {
  const auto make = find_computed(module)->step;
  return make == nullptr ? nullptr : make(pass);
}

std::unique_ptr<Stream> make_stream(const PassContext& pass) {
  for (const Module* module : pass.projector.model().settings().family->modules) {
    if (const auto make = find_computed(*module)->stream) return make(pass);
  }
  return std::make_unique<Stream>(pass);
}

}  // namespace reloom
