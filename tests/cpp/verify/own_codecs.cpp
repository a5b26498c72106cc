#include "own_codecs.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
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
               .planes = {{{DType::kI32}, {1, 8}},
                          {{DType::kF32}, {1, kGroup}},
                          {{DType::kI32}, {8, kGroup}},
                          {{DType::kI64}, kWholeMatrix}},
               .ragged = false},
              {"test", {"_packed", "_scale", "_zero_point", "_shape"}}) {}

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

  bool encode(const SourceLines& in, const Scaling& /*scaling*/, const Window& window,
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
};

class Global final : public Codec {
 public:
  Global()
      : Codec({.name = "test-global",
               .precision = "int8",
               .label = "INT8 weights",
               .planes = {{{DType::kI8}, {1, 1}}, {{DType::kF32}, kWholeMatrix}},
               .peak_of = Peak::kFusedMatrices},
              {"test", {"", "_global"}}) {}

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    for (int64_t row = 0; row < window.rows.size; ++row) {
      for (int64_t at = 0; at < window.columns.size; ++at) {
        put(out.line(row), at,
            get<float>(window.planes[1].first, 0) *
                get<std::int8_t>(window.planes[0].row(row), at));
      }
    }
  }

  bool encode(const SourceLines& in, const Scaling& scaling, const Window& window,
              Loss* /*loss*/) const override {
    put(window.planes[1].first, 0, scaling.peak / 127);
    for (int64_t row = 0; row < in.count; ++row) {
      for (int64_t at = 0; const float value : floats_of(in, row)) {
        put(window.planes[0].row(row), at++,
            static_cast<std::int8_t>(std::round(value / (scaling.peak / 127))));
      }
    }
    return true;
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    return plane == 1 && values.size() == 2 ? Dims() : Codec::plane_shape(plane, values);
  }
};

class Reordered final : public Codec {
 public:
  Reordered()
      : Codec({.name = "test-reordered",
               .precision = "int4",
               .label = "Reordered weights",
               .planes = {{{DType::kI32}, {1, 8}, true},
                          {{DType::kF32}, {1, Block::kAll}, true},
                          {{DType::kI32}, {Block::kAll, 1}}},
               .writing = Writing::kNever},
              {"test", {"qweight", "scales", "g_idx"}, "weight"}) {}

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
};

const std::vector<CodecPtr>& own_codecs() {
  static const std::vector<CodecPtr> all = {std::make_shared<Int4>(), std::make_shared<Global>(),
                                            std::make_shared<Reordered>()};
  return all;
}

// Each codec is a `quant_method`. Only the first's can declare others beside it.
class OwnDialect final : public Dialect {
 public:
  OwnDialect() : Dialect("test", "test") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override { return own_codecs(); }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    std::vector<CodecPtr> all = usual();
    std::erase_if(all, [&](const CodecPtr& codec) { return !declares(settings, codec->name); });
    if (!declares(settings, "test-int4")) return all;
    for (const Json& other : settings.at("beside")) {
      std::ranges::copy(declared_codecs({{"quantization_config", other}}), std::back_inserter(all));
    }
    return all;
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    Json beside = Json::array();
    for (const CodecUsage::Group& group : usage.groups) {
      if (group.codec->name == "test-int4") continue;
      beside.push_back(group.codec->dialect == name
                           ? Json{{"quant_method", group.codec->name}}
                           : dialect_of(*group.codec).write({{group}, usage.plain_modules}));
    }
    if (beside.size() == usage.groups.size()) return beside.front();
    return {{"quant_method", "test-int4"}, {"ignore", usage.plain_modules}, {"beside", beside}};
  }
};

CodecPtr registered(size_t index) {
  static std::once_flag once;
  std::call_once(once, [] { add_dialect(std::make_shared<OwnDialect>()); });
  return own_codecs()[index];
}

}  // namespace

CodecPtr int4_codec() { return registered(0); }
CodecPtr global_codec() { return registered(1); }
CodecPtr reordered_codec() { return registered(2); }

}  // namespace reloom
