#include "open/sample.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/text.h"
#include "checkpoint/companions.h"
#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/mtp.h"
#include "models/config.h"
#include "models/modules/moe.h"
#include "models/presets.h"
#include "models/quantization.h"
#include "open/opening.h"
#include "open/sample_codecs.h"

namespace reloom {
namespace {

// SplitMix64's output for this position of its sequence.
std::uint64_t random_bits(std::uint64_t key, std::uint64_t position) {
  std::uint64_t z = key + position * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// Two bytes of a tensor are drawn by picking an entry. No table means any bits at all.
constexpr size_t kTableSize = 4096;
using Table = std::array<std::uint16_t, kTableSize>;

// Roughly normal bf16 values, none of them zero. It uses no libm, whose results vary.
Table bell_curve(double mean, double deviation) {
  Table table{};
  for (size_t i = 0; i < kTableSize; ++i) {
    // Three uniform numbers on (-1, 1) add up to a variance of 1. Mirrored pairs centre it.
    const std::uint64_t bits = random_bits(0, i / 2 + 1);
    double sum = 0;
    for (int part = 0; part < 3; ++part) {
      sum += (static_cast<double>(bits >> (16 * part) & 0xffff) - 32767.5) / 32768;
    }
    const auto value = static_cast<float>(mean + deviation * (i % 2 == 0 ? sum : -sum));
    table[i] = static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16);
  }
  return table;
}

// Every pair of these bytes. Null if there are none.
std::shared_ptr<const Table> byte_pairs(const std::vector<std::uint8_t>& bytes) {
  if (bytes.empty()) return nullptr;
  Table table{};
  for (size_t i = 0; i < kTableSize; ++i) {
    table[i] = static_cast<std::uint16_t>(bytes[i % bytes.size()] << 8 |
                                          bytes[i / bytes.size() % bytes.size()]);
  }
  return std::make_shared<Table>(table);
}

class RandomBlob final : public Blob {
 public:
  RandomBlob(int64_t size, std::uint64_t key, std::shared_ptr<const Table> table)
      : Blob("random values", size), key_(key), table_(std::move(table)) {}

 private:
  [[nodiscard]] std::uint64_t word(int64_t index) const {
    const std::uint64_t bits = random_bits(key_, static_cast<std::uint64_t>(index));
    if (!table_) return bits;
    std::uint64_t picked = 0;
    for (int shift = 0; shift < 64; shift += 16) {
      picked |= std::uint64_t{(*table_)[(bits >> shift) % kTableSize]} << shift;
    }
    return picked;
  }

  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    for (int64_t index = offset / 8, skip = offset % 8; !out.empty(); skip = 0) {
      const auto bytes = std::bit_cast<std::array<std::byte, 8>>(word(index++));
      const size_t count = std::min(static_cast<size_t>(8 - skip), out.size());
      if (count == 8) {
        std::memcpy(out.data(), bytes.data(), 8);  // A constant size makes it one store.
      } else {
        std::memcpy(out.data(), bytes.data() + skip, count);
      }
      out = out.subspan(count);
    }
  }

  std::uint64_t key_;
  std::shared_ptr<const Table> table_;
};

// Mean and deviation that keep activations near 1 from layer to layer.
std::pair<double, double> distribution_of(const Parameter& parameter, bool tied) {
  if (parameter.use == Use::kNorm) return {parameter.centred || parameter.bias ? 0 : 1, 0.1};
  if (parameter.bias) return {0, 0.1};
  if (parameter.use == Use::kVector) return {0, 1};
  if (parameter.use == Use::kEmbedding && !parameter.original && !tied) return {0, 1};
  return {0, 1 / std::sqrt(static_cast<double>(parameter.size[kColumn]))};
}

// A table with a row of different experts for each token.
ContainerTensor random_experts(const Model& model, const Dims& shape, std::uint64_t key) {
  const auto experts = static_cast<std::uint64_t>(model.settings()[kExperts]);
  const auto chosen = static_cast<std::uint64_t>(shape[1]);
  std::string bytes(static_cast<size_t>(volume(shape)) * sizeof(std::uint64_t), '\0');
  for (std::uint64_t index = 0; index < bytes.size() / sizeof index; ++index) {
    const std::uint64_t bits = random_bits(key, index / chosen);
    const std::uint64_t step = 1 + (bits >> 32) % (experts / chosen);
    const std::uint64_t expert = (bits % experts + index % chosen * step) % experts;
    std::memcpy(&bytes[index * sizeof expert], &expert, sizeof expert);
  }
  const int64_t size = std::ssize(bytes);
  return {DType::kI64,
          shape,
          {{Box::whole(shape), string_blob("random experts", std::move(bytes)), 0, size}}};
}

Container random_container(const Model& model, const Layout& layout, std::uint64_t seed) {
  Container container;
  std::map<std::pair<double, double>, std::shared_ptr<const Table>> curves;
  const auto add = [&](const std::string& name, DType dtype, const Dims& shape,
                       const std::shared_ptr<const Table>& table) {
    std::uint64_t key = random_bits(seed, 1);
    for (const char c : name) key = random_bits(key, static_cast<unsigned char>(c));
    const int64_t size = volume(shape) * size_of(dtype);
    container[name] = {
        dtype,
        shape,
        {{Box::whole(shape), std::make_shared<RandomBlob>(size, key, table), 0, size}}};
  };
  for (const StoredTensor& stored : layout) {
    const Parameter& parameter = model[stored.pieces.front().parameter];
    if (parameter.use == Use::kIndices) {
      container[stored.name] =
          random_experts(model, stored.shape, random_bits(seed, stored.pieces.front().parameter));
      continue;
    }
    const auto [mean, deviation] = distribution_of(parameter, model.is_tied());
    if (const CodecPtr& codec = stored.codec) {
      stored.check_codec();
      for (size_t plane = 0; plane < codec->planes.size(); ++plane) {
        add(codec->plane_name(plane, stored.name), codec->planes[plane].dtypes.front(),
            codec->plane_shape(plane, stored.shape),
            byte_pairs(codec->likely_bytes(plane, deviation)));
      }
      continue;
    }
    auto& curve = curves[{mean, deviation}];
    if (!curve) curve = std::make_shared<Table>(bell_curve(mean, deviation));
    // Two bf16 values make an f32 that is near the second.
    add(stored.name, parameter.keep_f32 ? DType::kF32 : DType::kBF16,
        stored.declared.value_or(stored.shape), curve);
  }
  return container;
}

void cut_to_layers(int layers, Json& config) {
  if (layers < 1) fail("a sample needs at least one layer, not {}", layers);
  const Family* family =
      find_family(optional_value<std::string>(config, "model_type").value_or(""));
  if (family == nullptr) return;
  Json& keys = family->config_root.empty() ? config : config[family->config_root];
  if (!keys.is_object()) return;
  keys["num_hidden_layers"] = layers;
  for (const std::string_view key : words_of(family->mtp_keys)) keys.erase(key);
  // The pattern of layer types repeats, or is cut short.
  const Json pattern = keys.value("layer_types", Json());
  if (!pattern.is_array() || pattern.empty()) return;
  Json& types = keys["layer_types"] = Json::array();
  while (std::ssize(types) < std::min(layers, 1 << 16)) {
    types.push_back(pattern[types.size() % pattern.size()]);
  }
}

}  // namespace

Checkpoint sample_checkpoint(const SampleOptions& options) {
  Checkpoint checkpoint;
  std::optional<Json> config = find_preset(options.model);
  if (!config) {
    if (options.model.find('/') == std::string::npos && !fs::exists(options.model)) {
      fail("'{}' is neither a preset nor a config; the presets are {}", options.model,
           join(preset_names(), ", "));
    }
    const Supplied supplied =
        read_supplied({.config = options.model, .download = options.download});
    if (supplied.config) {
      config = supplied.config->values;
      checkpoint.inputs.push_back(fs::absolute(supplied.config->origin));
    }
    add_companions({&supplied.folder, 1}, checkpoint);
  }
  Json values = config.value_or(Json::object());
  if (options.layers) cut_to_layers(*options.layers, values);
  const auto model = in_context(options.model, [&] {
    return std::make_shared<const Model>(with_declared_mtp(read_config(values), values));
  });

  HfOptions form{form_for_transformers(*model)};
  const auto declared =
      in_context(options.model, [&] { return read_codecs(values, *model->settings().family); });
  if (std::ranges::any_of(declared, &Codec::needs_rows)) form.experts = ExpertForm::kPacked;
  const Layout layout = hf_layout(*model, form);
  Container container = random_container(*model, layout, options.seed);
  if (!declared.empty() && form.experts != ExpertForm::kPacked) {
    in_context(options.model, [&] { mark_quantized(*model, values, declared, layout, container); });
  }
  checkpoint.layout = "hf";
  checkpoint.config = std::make_shared<Json>(write_config(model->settings(), values));
  checkpoint.source = std::make_shared<Source>(model, layout, std::move(container));
  return checkpoint;
}

}  // namespace reloom
