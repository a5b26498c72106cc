#include "own_codecs.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "base/json.h"
#include "codecs/registry.h"

namespace reloom {
namespace {

constexpr int64_t kGroup = 16;

template <typename T>
T get(const std::byte* line, int64_t index) {
  T value{};
  std::memcpy(&value, line + index * static_cast<int64_t>(sizeof value), sizeof value);
  return value;
}

template <typename T>
void put(std::byte* line, int64_t index, T value) {
  std::memcpy(line + index * static_cast<int64_t>(sizeof value), &value, sizeof value);
}

int nibble(const std::byte* words, int64_t word, int64_t place) {
  return static_cast<int>(get<std::uint32_t>(words, word) >> (4 * place) & 15);
}

// The first clears the word.
void put_nibble(std::byte* words, int64_t word, int64_t place, float value) {
  const auto bits = static_cast<std::uint32_t>(std::clamp(value, 0.F, 15.F)) << (4 * place);
  put(words, word, place == 0 ? bits : bits | get<std::uint32_t>(words, word));
}

std::vector<float> floats_of(const SourceLines& in, int64_t row) {
  std::vector<float> values(static_cast<size_t>(in.length));
  std::ignore = convert_lines(in.some_lines(row, 1), DType::kF32,
                              {{reinterpret_cast<std::byte*>(values.data())}});
  return values;
}

bool declares(const Json& settings, std::string_view method) {
  return optional_value<std::string>(settings, "quant_method") == method;
}

class Int4 final : public Codec {
 public:
  Int4()
      : Codec({.name = "test-int4",
               .precision = "int4",
               .label = "INT4 weights",
               .planes = {{"_packed", {DType::kI32}, {1, 8}},
                          {"_scale", {DType::kF32}, {1, kGroup}},
                          {"_zero_point", {DType::kI32}, {8, kGroup}},
                          {"_shape", {DType::kI64}, kWholeMatrix}},
               .ragged = false}) {}

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const auto& cells = window.planes;
    for (int64_t row = 0; row < window.rows.size; ++row) {
      for (int64_t at = 0; at < window.columns.size; ++at) {
        const int zero = nibble(cells[2].row(row), at / kGroup, (window.rows.begin + row) % 8);
        const auto steps = static_cast<float>(nibble(cells[0].row(row), at / 8, at % 8) - zero);
        put(out.line(row), at, steps * get<float>(cells[1].row(row), at / kGroup));
      }
    }
  }

  bool encode(const SourceLines& in, float /*peak*/, const Window& window,
              Loss* /*loss*/) const override {
    const auto& cells = window.planes;
    put(cells[3].first, 0, window.matrix.rows);
    put(cells[3].first, 1, window.matrix.columns);
    for (int64_t row = 0; row < in.count; ++row) {
      const std::vector<float> values = floats_of(in, row);
      if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); })) return false;
      for (int64_t first = 0; first < in.length; first += kGroup) {
        const auto [least, most] = std::ranges::minmax(std::span(values).subspan(first, kGroup));
        const float low = std::min(least, 0.F);
        const float scale = std::max((std::max(most, 0.F) - low) / 15, 1e-30F);
        const float zero = std::round(-low / scale);
        put(cells[1].row(row), first / kGroup, scale);
        put_nibble(cells[2].row(row), first / kGroup, row % 8, zero);
        for (int64_t at = first; at < first + kGroup; ++at) {
          put_nibble(cells[0].row(row), at / 8, at % 8, std::round(values[at] / scale) + zero);
        }
      }
    }
    return true;
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    if (plane != 3) return Codec::plane_shape(plane, values);
    return values.size() == 2 ? Dims{2} : Dims{values[0], 2};
  }

  [[nodiscard]] std::vector<CodecPtr> read_config(const Json& settings) const override {
    if (!declares(settings, name)) return {};
    std::vector<CodecPtr> all = {int4_codec()};
    for (const Json& other : settings.at("beside")) {
      std::ranges::copy(declared_codecs({{"quantization_config", other}}), std::back_inserter(all));
    }
    return all;
  }

  [[nodiscard]] Json write_config(const CodecUsage& usage) const override {
    Json beside = Json::array();
    for (const auto& [codec, modules] : usage.groups) {
      if (codec->name != name) beside.push_back(codec->write_config(usage));
    }
    return {{"quant_method", name}, {"ignore", usage.plain_modules}, {"beside", beside}};
  }

  [[nodiscard]] Evidence weigh(const Corners& corners) const override {
    return corners.correlation > 0.99 ? Evidence::kNone : Evidence::kAgainst;
  }
};

class Global final : public Codec {
 public:
  Global()
      : Codec({.name = "test-global",
               .precision = "int8",
               .label = "INT8 weights",
               .planes = {{"", {DType::kI8}, {1, 1}}, {"_global", {DType::kF32}, kWholeMatrix}},
               .peak_of = Peak::kFusedMatrices}) {}

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    for (int64_t row = 0; row < window.rows.size; ++row) {
      for (int64_t at = 0; at < window.columns.size; ++at) {
        put(out.line(row), at,
            get<float>(window.planes[1].first, 0) *
                get<std::int8_t>(window.planes[0].row(row), at));
      }
    }
  }

  bool encode(const SourceLines& in, float peak, const Window& window,
              Loss* /*loss*/) const override {
    put(window.planes[1].first, 0, peak / 127);
    for (int64_t row = 0; row < in.count; ++row) {
      for (int64_t at = 0; const float value : floats_of(in, row)) {
        put(window.planes[0].row(row), at++,
            static_cast<std::int8_t>(std::round(value / (peak / 127))));
      }
    }
    return true;
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    return plane == 1 && values.size() == 2 ? Dims() : Codec::plane_shape(plane, values);
  }

  [[nodiscard]] std::vector<CodecPtr> read_config(const Json& settings) const override {
    return declares(settings, name) ? std::vector{global_codec()} : std::vector<CodecPtr>();
  }

  [[nodiscard]] Json write_config(const CodecUsage& /*usage*/) const override {
    return {{"quant_method", name}};
  }
};

class Reordered final : public Codec {
 public:
  Reordered()
      : Codec({.name = "test-reordered",
               .precision = "int4",
               .label = "Reordered weights",
               .planes = {{"qweight", {DType::kI32}, {1, 8}, true},
                          {"scales", {DType::kF32}, {1, Block::kAll}, true},
                          {"g_idx", {DType::kI32}, {Block::kAll, 1}}},
               .replaces = "weight",
               .writing = Writing::kNever}) {}

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const auto& cells = window.planes;
    for (int64_t row = 0; row < window.rows.size; ++row) {
      for (int64_t at = 0; at < window.columns.size; ++at) {
        const auto scale = get<float>(cells[1].row(row), get<std::int32_t>(cells[2].first, at));
        put(out.line(row), at,
            scale * static_cast<float>(nibble(cells[0].row(row), at / 8, at % 8) - 8));
      }
    }
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    if (plane == 0) return Codec::plane_shape(plane, values);
    return plane == 1 ? Dims{values[1] / kGroup, values[0]} : Dims{values[1]};
  }

  [[nodiscard]] std::vector<CodecPtr> read_config(const Json& settings) const override {
    return declares(settings, name) ? std::vector{reordered_codec()} : std::vector<CodecPtr>();
  }
};

const std::array<CodecPtr, 3>& own_codecs() {
  static const std::array<CodecPtr, 3> all = [] {
    std::array<CodecPtr, 3> made = {std::make_shared<Int4>(), std::make_shared<Global>(),
                                    std::make_shared<Reordered>()};
    std::ranges::for_each(made, add_codec);
    return made;
  }();
  return all;
}

}  // namespace

CodecPtr int4_codec() { return own_codecs()[0]; }
CodecPtr global_codec() { return own_codecs()[1]; }
CodecPtr reordered_codec() { return own_codecs()[2]; }

}  // namespace reloom
