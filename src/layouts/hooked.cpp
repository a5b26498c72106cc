#include "layouts/hooked.h"

#include <utility>

#include "layouts/resolver.h"
#include "models/modules/attention.h"

namespace reloom {
namespace {

StoredTensor zeros(std::string name, int64_t size) {
  Piece padding{.region = {}, .origin = {0}, .along = {}};
  padding.region[kRow].size = size;
  padding.along[kRow].axis = 0;
  return {.name = std::move(name), .shape = {size}, .pieces = {padding}};
}

// Cuts a tensor of one piece along `cut`, and stacks the parts on a new first axis.
StoredTensor by_head(StoredTensor tensor, Axis cut, int64_t head_dim) {
  Piece piece = tensor.pieces.front();
  const int64_t heads = piece.region[cut].size / head_dim;
  tensor.shape[static_cast<size_t>(piece.along[cut].axis)] = head_dim;
  Dims shape{heads};
  for (const int64_t size : tensor.shape) shape.push_back(size);
  for (Along& along : piece.along) {
    if (along.axis != Along::kNowhere) ++along.axis;
  }
  piece.origin = Dims::zeros(shape.size());
  tensor.shape = shape;
  tensor.pieces.clear();
  for (int64_t head = 0; head < heads; ++head) {
    piece.origin[0] = head;
    piece.region[cut] = {head * head_dim, head_dim};
    tensor.pieces.push_back(piece);
  }
  return tensor;
}

struct HookedRow {
  Place place;
  std::string_view bias{};  // HookedTransformer has it whether or not the model does.
  std::optional<Axis> heads{};
};

// A second spelling is that of its ungrouped attention class.
constexpr auto kRows = std::to_array<HookedRow>({
    {{"embed.W_E", "embedding"}},
    {{"ln_final.w", "final_norm"}},
    {{.names = "unembed.W_U", .parts = "head", .transposed = true}},
    {{"ln1.w", "attention.norm"}},
    {{.names = "attn.W_Q", .parts = "attention.q", .transposed = true}, "attn.b_Q", kRow},
    {{.names = "attn._W_K attn.W_K", .parts = "attention.k", .transposed = true},
     "attn._b_K attn.b_K",
     kRow},
    {{.names = "attn._W_V attn.W_V", .parts = "attention.v", .transposed = true},
     "attn._b_V attn.b_V",
     kRow},
    {{.names = "attn.W_O", .parts = "attention.out", .transposed = true}, "attn.b_O", kColumn},
    {{"attn.q_norm.w", "attention.q_norm"}},
    {{"attn.k_norm.w", "attention.k_norm"}},
    {{"attn.sinks", "attention.sinks"}},
    {{"ln2.w", "mlp.norm"}},
    {{.names = "mlp.W_gate", .parts = "mlp.gate", .transposed = true}},
    // b_in is added after the gating, so hooked_config refuses a model that has a bias for it.
    {{.names = "mlp.W_in", .parts = "mlp.up", .transposed = true}, "mlp.b_in"},
    {{.names = "mlp.W_out", .parts = "mlp.down", .transposed = true}, "mlp.b_out"},
    {{"mlp.W_gate.weight", "router"}, "mlp.W_gate.bias"},
    {{"mlp.experts.{}.W_gate.weight", "experts.gate"}, "mlp.experts.{}.W_gate.bias"},
    {{"mlp.experts.{}.W_in.weight", "experts.up"}, "mlp.experts.{}.W_in.bias"},
    {{"mlp.experts.{}.W_out.weight", "experts.down"}, "mlp.experts.{}.W_out.bias"},
});

class HookedBuilder {
 public:
  HookedBuilder(const Model& model, bool grouped) : model_(model), grouped_(grouped) {}

  Layout build() && {
    std::vector<size_t> experts;
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      if (model_[index].bias) continue;
      if (model_[index].per_expert) {
        experts.push_back(index);
        continue;
      }
      add_experts(std::exchange(experts, {}));
      add(index, model_[index].local_name());
    }
    if (model_.is_tied()) {
      add(model_.embedding(), "head");
      layout_.back().replica = true;
    }
    layout_.push_back(zeros("unembed.b_U", model_[model_.embedding()].size[kRow]));
    return std::move(layout_);
  }

 private:
  // Expert by expert, so that an interleaved source is still cached when its up is read.
  void add_experts(const std::vector<size_t>& matrices) {
    const int64_t count = matrices.empty() ? 0 : model_[matrices.front()].size[kExpert];
    for (int64_t expert = 0; expert < count; ++expert) {
      for (const size_t index : matrices) add(index, model_[index].local_name(), expert);
    }
  }

  // A weight, and the bias that HookedTransformer gives it.
  void add(size_t index, std::string_view part, std::optional<int64_t> expert = {}) {
    const auto* row =
        std::ranges::find(kRows, part, [](const HookedRow& each) { return each.place.parts; });
    if (row == kRows.end()) return;  // hooked_config refuses the model.
    const Parameter& weight = model_[index];
    const std::string prefix = prefixes_of(weight, {.layers = "blocks."}, weight.layer).front();
    const auto spelled = [&](std::string_view names) {
      const auto words = words_of(names);
      return for_expert(prefix + std::string(grouped_ ? words.front() : words.back()),
                        expert.value_or(0));
    };
    const auto whole = [&](size_t parameter, std::string_view names) {
      const Placed placed{row->place, {parameter}};
      return resolve(model_, placed, spelled(names), rows_of(model_, placed), expert);
    };
    const auto push = [&](StoredTensor tensor, std::optional<Axis> heads) {
      layout_.push_back(heads ? by_head(std::move(tensor), *heads, model_.settings()[kHeadDim])
                              : std::move(tensor));
    };
    push(whole(index, row->place.names), row->heads);
    if (row->bias.empty()) return;
    const std::optional<size_t> bias = model_.bias_of(index);
    push(bias ? whole(*bias, row->bias) : zeros(spelled(row->bias), weight.size[kRow]),
         row->heads == kRow ? row->heads : std::nullopt);
  }

  const Model& model_;
  bool grouped_;
  Layout layout_;
};

}  // namespace

Layout hooked_layout(const Model& model, bool grouped) {
  return HookedBuilder(model, grouped).build();
}

std::string_view hooked_set_aside_rule(std::string_view name) {
  // HookedTransformer computes these from its config, but lists them in its state dict.
  if (name.ends_with(".attn.mask") || name.ends_with(".attn.IGNORE")) return "attention masks";
  const bool rotary = name.ends_with(".attn.rotary_sin") || name.ends_with(".attn.rotary_cos");
  return rotary ? "rotary tables" : "";
}

}  // namespace reloom
