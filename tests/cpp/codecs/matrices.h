#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "base/json.h"
#include "codecs/integers.h"
#include "codecs/registry.h"

// One matrix in memory, in any codec that is registered.
namespace reloom {

using Floats = std::vector<float>;

struct NamedCodec {
  std::string name;
  std::string options;
  CodecPtr codec;
};

inline void PrintTo(const NamedCodec& each, std::ostream* out) { *out << each.name; }

// Each dialect's, with every option that it takes, less those that differ only in their names.
inline std::vector<NamedCodec> every_encoder() {
  std::vector<NamedCodec> all;
  for (const CodecPtr& usual : codecs()) {
    if (usual->writing != Codec::Writing::kByEncoding) continue;
    for (const char* options : {"", ",nearest", ",e8m0", ",block=16x48", ",group=32", ",channel",
                                ",asymmetric", ",group=32,asymmetric", ",channel,asymmetric"}) {
      std::string name = usual->name + ":" + usual->dialect + options;
      CodecPtr codec = usual;
      try {
        if (*options != '\0') codec = dialect_of(*usual).encoder(parse_scheme(name), Json());
      } catch (const Error&) {
        continue;
      }
      std::ranges::replace_if(
          name, [](char c) { return std::isalnum(c) == 0; }, '_');
      const auto is_same = [&](const NamedCodec& other) {
        return other.codec->decodes_like(*codec) && other.options == options &&
               std::ranges::equal(codec->planes, other.codec->planes, {}, &Plane::dtypes,
                                  &Plane::dtypes);
      };
      if (std::ranges::none_of(all, is_same)) all.push_back({name, options, codec});
    }
  }
  // Only releases have it.
  all.push_back({"int8_tensor", "",
                 integer_codec({.bits = 8, .block = kWholeMatrix, .packed = false},
                               {"compressed-tensors", {"", "_scale"}})});
  return all;
}

inline std::string codec_label(const testing::TestParamInfo<NamedCodec>& each) {
  return each.param.name;
}

inline int64_t pick(std::mt19937& random, int64_t count) {
  return static_cast<int64_t>(random()) % count;
}

inline std::vector<std::byte> stored_as(DType dtype, const Floats& values) {
  std::vector<std::byte> bytes(values.size() * static_cast<size_t>(size_of(dtype)));
  std::ignore = convert_lines({Encoding::kF32,
                               {{reinterpret_cast<const std::byte*>(values.data())}},
                               {},
                               1,
                               std::ssize(values)},
                              dtype, {{bytes.data()}});
  return bytes;
}

inline Floats rounded_to(DType dtype, Floats values) {
  const std::vector<std::byte> bytes = stored_as(dtype, values);
  std::ignore = convert_lines({plain_encoding(dtype), {{bytes.data()}}, {}, 1, std::ssize(values)},
                              DType::kF32, {{reinterpret_cast<std::byte*>(values.data())}});
  return values;
}

inline float peak_of(const Floats& values) {
  float peak = 0;
  for (const float value : values) peak = std::max(peak, std::abs(value));
  return peak;
}

struct Rectangle {
  Range rows;
  Range columns;
};

// Values as an encoder takes them.
struct Input {
  Input(const Floats& values, int64_t its_columns, DType its_dtype = DType::kF32)
      : bytes(stored_as(its_dtype, values)), columns(its_columns), dtype(its_dtype) {}

  [[nodiscard]] SourceLines lines(const Rectangle& part) const {
    const int64_t size = size_of(dtype);
    return {plain_encoding(dtype),
            {{&bytes[(part.rows.begin * columns + part.columns.begin) * size]}, columns * size},
            {},
            part.rows.size,
            part.columns.size};
  }

  std::vector<std::byte> bytes;
  int64_t columns;
  DType dtype;
};

class Matrix {
 public:
  // Of a few blocks, ragged where it may be, and with each plane in any of its dtypes.
  Matrix(CodecPtr its_codec, std::mt19937& random) : codec(std::move(its_codec)) {
    const int64_t unit = codec->column_unit();
    size = {1 + pick(random, std::max<int64_t>(24, 3 * codec->block().rows / 2)),
            1 + pick(random, std::max<int64_t>(200, 3 * unit))};
    if (!codec->ragged) size.columns = round_up(size.columns, unit);
    for (const Plane& plane : codec->planes) {
      dtypes_.push_back(plane.dtypes[pick(random, std::ssize(plane.dtypes))]);
    }
    resize(size);
  }

  void resize(const Block& now) {
    size = now;
    planes.clear();
    for (size_t plane = 0; plane < dtypes_.size(); ++plane) {
      planes.emplace_back(grid(plane).rows * grid(plane).line_bytes());
    }
  }

  // The same, with this in every byte.
  [[nodiscard]] Matrix filled(int byte) const {
    Matrix other = *this;
    for (auto& plane : other.planes) std::ranges::fill(plane, static_cast<std::byte>(byte));
    return other;
  }

  [[nodiscard]] Grid grid(size_t plane) const {
    return codec->grid(plane, {size.rows, size.columns}, dtypes_[plane]);
  }
  [[nodiscard]] Rectangle whole() const { return {{0, size.rows}, {0, size.columns}}; }

  Window window(const Rectangle& part) {
    Window found{size, part.rows, part.columns};
    for (size_t plane = 0; plane < planes.size(); ++plane) {
      const Grid cells = grid(plane);
      found.planes[plane] = {&planes[plane][cells.offset(0, part.rows.begin, part.columns.begin)],
                             cells.line_bytes(), dtypes_[plane], cells.block.rows};
    }
    return found;
  }

  // Of one size, in whole blocks.
  [[nodiscard]] std::vector<Rectangle> tiles(std::mt19937& random) const {
    const auto side = [&](int64_t all, int64_t unit) {
      return unit * (1 + pick(random, ceil_div(all, unit)));
    };
    const int64_t height = side(size.rows, codec->block().rows);
    const int64_t width = side(size.columns, codec->block().columns);
    std::vector<Rectangle> all;
    for (int64_t row = 0; row < size.rows; row += height) {
      for (int64_t column = 0; column < size.columns; column += width) {
        all.push_back(
            {intersect(whole().rows, {row, height}), intersect(whole().columns, {column, width})});
      }
    }
    std::ranges::shuffle(all, random);
    return all;
  }

  // In bf16, with rows of unlike sizes and a row of zeros.
  [[nodiscard]] Floats draw(std::mt19937& random) const {
    std::normal_distribution<float> normal(0, 0.02F);
    Floats values;
    for (int64_t row = 0; row < size.rows; ++row) {
      const float factor = row == 2 ? 0 : 1 + static_cast<float>(row % 3) / 2;
      for (int64_t column = 0; column < size.columns; ++column) {
        values.push_back(factor * normal(random));
      }
    }
    return rounded_to(DType::kBF16, values);
  }

  bool encode(const Floats& values, const Scaling& scaling, Loss* loss = nullptr) {
    return codec->encode(Input(values, size.columns).lines(whole()), scaling, window(whole()),
                         loss);
  }

  Floats decode() {
    Floats values(static_cast<size_t>(size.rows * size.columns));
    codec->decode(window(whole()),
                  {{reinterpret_cast<std::byte*>(values.data())}, 4 * size.columns});
    return values;
  }

  // Any that are numbers, also those that no encoder would write.
  void draw_codes(std::mt19937& random) {
    for (std::byte& code : planes[0]) {
      code = static_cast<std::byte>(random());
      const bool is_nan =
          dtypes_[0] == DType::kF8E4M3 && (code | std::byte{0x80}) == std::byte{0xFF};
      if (is_nan) code = std::byte{0x80};
    }
  }

  CodecPtr codec;
  Block size;
  std::vector<std::vector<std::byte>> planes;

 private:
  std::vector<DType> dtypes_;
};

}  // namespace reloom
