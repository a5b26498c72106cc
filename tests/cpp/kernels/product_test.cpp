#include "kernels/product.h"

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/every_target.h"
#include "kernels/scalar.h"
#include "support/testing.h"

namespace reloom {
namespace {

using std::int64_t;
using Floats = std::vector<float>;

constexpr float kUntouched = 12345;

// Lines at an odd address with gaps between them, ending where their memory does.
class Matrix {
 public:
  Matrix(Encoding encoding, int64_t rows, int64_t columns)
      : line_(encoding == Encoding::kMxfp4 ? columns / 2
                                           : columns * size_of(exact_dtype(encoding))),
        values_(rows * (line_ + 1)),
        scales_(rows * (columns / 32)),
        lines_{encoding,
               {{values_.data() + 1}, line_ + 1},
               {{scales_.data()}, columns / 32},
               rows,
               columns} {}

  [[nodiscard]] const SourceLines& lines() const { return lines_; }
  std::vector<std::byte>& values() { return values_; }
  std::vector<std::byte>& scales() { return scales_; }

  void assign(const SourceLines& from) {
    ASSERT_TRUE(scalar::convert_lines(from, exact_dtype(lines_.encoding),
                                      {{values_.data() + 1}, line_ + 1}));
  }

  [[nodiscard]] Floats decoded() const {
    Floats all(lines_.count * lines_.length);
    EXPECT_TRUE(scalar::convert_lines(
        lines_, DType::kF32, {{reinterpret_cast<std::byte*>(all.data())}, lines_.length * 4}));
    return all;
  }

 private:
  int64_t line_;
  std::vector<std::byte> values_;
  std::vector<std::byte> scales_;
  SourceLines lines_;
};

SourceLines lines_of(const Floats& values, int64_t columns) {
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  return {Encoding::kF32, {{first}, columns * 4}, {}, std::ssize(values) / columns, columns};
}

// Each row of the result ends in a value that must stay.
Floats product_of(const SourceLines& weights, std::span<const float> inputs) {
  Operand in;
  in.resize(std::ssize(inputs) / weights.length, weights.length);
  for (int64_t i = 0; i < in.count(); ++i) in.set(i, &inputs[i * weights.length]);
  Floats out(in.count() * (weights.count + 1), kUntouched);
  multiply(weights, in, out.data(), weights.count + 1);
  return out;
}

class Product : public EveryTarget {
 protected:
  Floats normal(int64_t count) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  Matrix random_matrix(Encoding encoding, int64_t rows, int64_t columns) {
    Matrix matrix(encoding, rows, columns);
    if (encoding != Encoding::kMxfp4) {
      matrix.assign(lines_of(normal(rows * columns), columns));
      return matrix;
    }
    for (std::byte& pair : matrix.values()) pair = static_cast<std::byte>(random_());
    for (std::byte& scale : matrix.scales()) scale = static_cast<std::byte>(120 + random_() % 9);
    return matrix;
  }

  void expect_right(Encoding encoding, int64_t rows, int64_t columns, int64_t count) {
    SCOPED_TRACE(fmt::format("{} {} x {}, {} inputs", name_of(encoding), rows, columns, count));
    const Matrix matrix = random_matrix(encoding, rows, columns);
    const Floats weights = matrix.decoded();
    const Floats inputs = normal(count * columns);
    const Floats out = product_of(matrix.lines(), inputs);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t r = 0; r < rows; ++r) {
        double sum = 0;
        double size = 0;
        for (int64_t k = 0; k < columns; ++k) {
          const double term = double{weights[r * columns + k]} * inputs[i * columns + k];
          sum += term;
          size += std::abs(term);
        }
        ASSERT_NEAR(out[i * (rows + 1) + r], sum, 3e-7 * size);
      }
      ASSERT_EQ(out[i * (rows + 1) + rows], kUntouched);
    }
  }

 private:
  std::mt19937 random_;
};

TEST_P(Product, MatchesDoublePrecisionAtEveryEdge) {
  for (int64_t count = 1; count <= 11; ++count) {
    for (const int64_t rows : {1, 2, 3, 4, 9}) {
      for (const int64_t columns : {32, 96}) expect_right(Encoding::kMxfp4, rows, columns, count);
      for (const Encoding encoding : {Encoding::kBF16, Encoding::kF16, Encoding::kF32}) {
        for (const int64_t columns : {1, 31, 32, 77}) expect_right(encoding, rows, columns, count);
      }
    }
  }
}

TEST_P(Product, SpansSeveralPanels) { expect_right(Encoding::kF32, 51, 2881, 6); }

TEST_P(Product, BitsDependOnValuesAlone) {
  const int64_t rows = 7;
  const int64_t columns = 160;
  const Matrix packed = random_matrix(Encoding::kMxfp4, rows, columns);
  const Floats inputs = normal(9 * columns);
  const Floats expected = product_of(packed.lines(), inputs);
  for (const Encoding encoding : {Encoding::kBF16, Encoding::kF16, Encoding::kF32}) {
    Matrix plain(encoding, rows, columns);
    plain.assign(packed.lines());
    EXPECT_EQ(product_of(plain.lines(), inputs), expected) << name_of(encoding);
  }
  const Floats alone = product_of(packed.lines(), std::span(inputs).last(columns));
  EXPECT_EQ(alone, Floats(expected.end() - rows - 1, expected.end()));
}

TEST_P(Product, DecodesEveryMxfp4CodeAndScale) {
  Matrix matrix(Encoding::kMxfp4, 16 * 256, 32);
  for (size_t row = 0; row < matrix.scales().size(); ++row) {
    matrix.values()[row * 17 + 1] = static_cast<std::byte>(row % 16);
    matrix.scales()[row] = static_cast<std::byte>(row / 16);
  }
  const Floats ones(32, 1);
  const Floats out = product_of(matrix.lines(), ones);
  const Floats weights = matrix.decoded();
  for (size_t row = 0; row < matrix.scales().size(); ++row) ASSERT_EQ(out[row], weights[row * 32]);
}

TEST_P(Product, DecodesEveryF16) {
  Matrix matrix(Encoding::kF16, 1 << 16, 1);
  for (size_t bits = 0; bits < 1 << 16; ++bits)
    std::memcpy(&matrix.values()[bits * 3 + 1], &bits, 2);
  const Floats one{1};
  const Floats out = product_of(matrix.lines(), one);
  const Floats weights = matrix.decoded();
  for (size_t bits = 0; bits < weights.size(); ++bits) {
    ASSERT_TRUE(std::isnan(weights[bits]) ? !std::isfinite(out[bits]) : out[bits] == weights[bits])
        << bits;
  }
}

TEST_P(Product, RefusesInputsOfAnotherLength) {
  const Floats weights(8);
  Operand in;
  in.resize(1, 7);
  EXPECT_THAT([&] { multiply(lines_of(weights, 8), in, nullptr, 1); }, fails_with("8 columns"));
}

TEST_P(Product, BlendMatchesDoublePrecision) {
  for (const int64_t length : {1, 12, 16, 64, 87}) {
    const int64_t count = 13;
    const Floats values = normal(count * (length + 3));
    const Floats shares = normal(count);
    Floats out(length + 1, kUntouched);
    blend({values.data(), length + 3, count, length}, shares.data(), out.data());
    for (int64_t k = 0; k < length; ++k) {
      double sum = 0;
      for (int64_t r = 0; r < count; ++r) sum += double{shares[r]} * values[r * (length + 3) + k];
      ASSERT_NEAR(out[k], sum, 5e-6) << length;
    }
    EXPECT_EQ(out.back(), kUntouched);
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Product, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
