#include "codecs/nf4.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <utility>

#include "base/json.h"
#include "kernels/unpack.h"

namespace reloom {
namespace {

using Table = std::array<float, 16>;

// Quantiles of the normal distribution.
constexpr Table kNf4Table = {-1.0F,
                             -0.6961928009986877F,
                             -0.5250730514526367F,
                             -0.39491748809814453F,
                             -0.28444138169288635F,
                             -0.18477343022823334F,
                             -0.09105003625154495F,
                             0.0F,
                             0.07958029955625534F,
                             0.16093020141124725F,
                             0.24611230194568634F,
                             0.33791524171829224F,
                             0.44070982933044434F,
                             0.5626170039176941F,
                             0.7229568362236023F,
                             1.0F};

constexpr Table kFp4Table = [] {
  Table table = {0, 0.0625F, 8, 12, 4, 6, 2, 3};
  for (size_t code = 0; code < 8; ++code) {
    table[code] /= 12;
    table[code + 8] = -table[code];
  }
  return table;
}();

// What a tensor's own planes say.
struct QuantState {
  Dims shape{};
  int64_t block = 64;
  int64_t nested_block = 256;  // In scales.
  float offset = 0;            // Of nested scales.
  int64_t storage_bytes = 0;   // Of an element of the codes. 0 until it is known.
};

std::string table_name(const Nf4Form& form) { return form.fp4 ? "fp4" : "nf4"; }

int64_t read_block_size(const Json& state, std::string_view key) {
  const auto size = required_value<int64_t>(state, key);
  if (size < 32 || size > 4096 || !std::has_single_bit(static_cast<std::uint64_t>(size))) {
    fail("{} is {}, not a power of two from 32 to 4096", key, size);
  }
  return size;
}

QuantState parse_state(const Json& stated, const Nf4Form& form) {
  if (required_value<std::string>(stated, "quant_type") != table_name(form)) {
    fail("its quant_type is not {}", table_name(form));
  }
  QuantState state{.block = read_block_size(stated, "blocksize")};
  const Json* shape = find_value(stated, "shape");
  if (shape == nullptr || !shape->is_array()) fail("it states no shape");
  for (const Json& size : *shape) state.shape.push_back(json_as<int64_t>(size, "shape"));
  if (volume(state.shape) == 0 || state.shape.size() < 2) {
    fail("its shape {} is no matrix's", to_string(state.shape));
  }
  if (!form.nested) {
    if (stated.contains("nested_offset")) fail("it has a nested_offset, but its scales are floats");
    return state;
  }
  if (required_value<std::string>(stated, "nested_dtype") != "float32") {
    fail("its nested_dtype is not float32");
  }
  state.nested_block = read_block_size(stated, "nested_blocksize");
  const auto offset = required_value<double>(stated, "nested_offset");
  if (!(std::abs(offset) <= std::numeric_limits<float>::max()))
    fail("its nested_offset is not finite");
  state.offset = static_cast<float>(offset);
  return state;
}

CodecTraits traits_of(const Nf4Form& form, const QuantState& state) {
  const auto flat = [](std::vector<DType> dtypes, int64_t values) {
    return Plane{.dtypes = std::move(dtypes), .block = {1, values}, .flat = true};
  };
  std::vector<Plane> planes = {
      flat({DType::kU8, DType::kBF16, DType::kF16, DType::kF32, DType::kI8}, 2),
      flat({form.nested ? DType::kU8 : DType::kF32}, state.block), flat({DType::kF32}, Block::kAll),
      flat({DType::kU8}, Block::kAll)};
  if (form.nested) {
    planes.push_back(flat({DType::kF32}, state.block * state.nested_block));
    planes.push_back(flat({DType::kF32}, Block::kAll));
  }
  return {.name = table_name(form),
          .precision = table_name(form),
          .label = form.fp4 ? "FP4 weights" : "NF4 weights",
          .planes = std::move(planes),
          .writing = Codec::Writing::kByCopying};
}

Naming naming_of(const Nf4Form& form) {
  Naming naming{"bitsandbytes",
                {"", ".absmax", ".quant_map", ".quant_state.bitsandbytes__" + table_name(form)}};
  if (form.nested) {
    naming.suffixes.insert(naming.suffixes.end(), {".nested_absmax", ".nested_quant_map"});
  }
  return naming;
}

float float_in(const Cells& cells, int64_t index) {
  float value = 0;
  std::memcpy(&value, cells.first + index * 4, sizeof value);
  return value;
}

class Nf4 final : public Codec {
 public:
  Nf4(const Nf4Form& form, const QuantState& state)
      : Codec(traits_of(form, state), naming_of(form)), form_(form), state_(state) {}

  [[nodiscard]] const Nf4Form& form() const { return form_; }

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const Table& table = form_.fp4 ? kFp4Table : kNf4Table;
    for (int64_t code = 0; const float value : table) {
      // Some of bitsandbytes' kernels take the stored table, and others their own.
      if (float_in(window.planes[kTable], code++) != value) fail("its quant_map is not {}'s", name);
    }
    std::vector<float> scales;
    for (int64_t row = 0; row < window.rows.size; ++row) {
      const int64_t first =
          (window.rows.begin + row) * window.matrix.columns + window.columns.begin;
      const int64_t lead = (first + window.planes[kScales].flat_origin) % state_.block;
      scales.resize(static_cast<size_t>(ceil_div(lead + window.columns.size, state_.block)));
      read_scales(window, first, scales);
      decode_nibbles({window.planes[kCodes].first, first + window.planes[kCodes].flat_origin,
                      window.columns.size, table.data(), scales.data(), state_.block, lead},
                     out.line(row));
    }
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    if (plane == kTable) return {std::ssize(kNf4Table)};
    if (plane == kNestedTable) return {256};
    Dims shape = Codec::plane_shape(plane, values);
    if (plane != kCodes) return shape;
    return {ceil_div(shape[0], std::max<int64_t>(state_.storage_bytes, 1)), 1};
  }

  [[nodiscard]] bool accepts(size_t plane, const Dims& shape, const Dims& values) const override {
    if (plane == kState) return shape.size() == 1;
    if (plane != kCodes) return Codec::accepts(plane, shape, values);
    if (shape.empty() || shape[0] != volume(shape)) return false;
    return state_.storage_bytes == 0 ||
           checked_mul(shape[0], state_.storage_bytes) == ceil_div(volume(values), 2);
  }

  [[nodiscard]] Dims values_shape(std::span<const HeldPlane> held) const override {
    return read_state(held).shape;
  }

  [[nodiscard]] CodecPtr bound_to(const Dims& values,
                                  std::span<const HeldPlane> held) const override {
    const QuantState state = read_state(held);
    if (volume(state.shape) != volume(values) || state.shape.back() != values.back()) {
      fail(
          "tensor {} states the shape {}, but the config implies {}. Check that the config is this "
          "model's",
          held[kState].name, to_string(state.shape), to_string(values));
    }
    return std::make_shared<Nf4>(form_, state);
  }

 private:
  static constexpr size_t kCodes = 0;
  static constexpr size_t kScales = 1;
  static constexpr size_t kTable = 2;
  static constexpr size_t kState = 3;
  static constexpr size_t kNestedScales = 4;
  static constexpr size_t kNestedTable = 5;

  [[nodiscard]] QuantState read_state(std::span<const HeldPlane> held) const {
    const std::string text = held[kState].bytes();
    QuantState state = in_context("tensor " + held[kState].name,
                                  [&] { return parse_state(parse_json(text), form_); });
    state.storage_bytes = size_of(held[kCodes].dtype);
    return state;
  }

  // From that of the matrix's value `first` on.
  void read_scales(const Window& window, int64_t first, std::span<float> scales) const {
    const Cells& stored = window.planes[kScales];
    const int64_t block = (first + stored.flat_origin) / state_.block;
    if (!form_.nested) {
      std::memcpy(scales.data(), stored.first + block * 4, scales.size_bytes());
      return;
    }
    const Cells& nested = window.planes[kNestedScales];
    const int shift = std::countr_zero(static_cast<std::uint64_t>(state_.nested_block));
    const int64_t within = (first + nested.flat_origin) / state_.block;
    for (int64_t i = 0; float& scale : scales) {
      const auto code = std::to_integer<int64_t>(stored.first[block + i]);
      scale =
          float_in(window.planes[kNestedTable], code) * float_in(nested, (within + i) >> shift) +
          state_.offset;
      ++i;
    }
  }

  Nf4Form form_;
  QuantState state_;
};

}  // namespace

CodecPtr nf4_codec(const Nf4Form& form) { return std::make_shared<Nf4>(form, QuantState{}); }

const Nf4Form* nf4_form(const Codec& codec) {
  const auto* own = dynamic_cast<const Nf4*>(&codec);
  return own != nullptr ? &own->form() : nullptr;
}

}  // namespace reloom
