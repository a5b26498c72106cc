// Comparing, checking and digesting must not depend on how either side is arranged or tiled.

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>

#include "base/json.h"
#include "kernels/scalar_reductions.h"
#include "layouts/hf.h"
#include "layouts/megatron/layout.h"
#include "models/config.h"
#include "models/presets.h"
#include "support/testing.h"
#include "verify/compare.h"
#include "verify/fingerprint.h"
#include "verify/health.h"

namespace reloom {
namespace {

constexpr int64_t kExperts = 4;
constexpr int64_t kHidden = 224;
constexpr int64_t kWidth = 160;
constexpr int64_t kMatrix = kHidden * kWidth;

// By parameter, in row-major order.
using Numbers = std::vector<std::vector<float>>;

// Hugging Face's fused form is transposed and interleaved, and Megatron's is neither.
enum class Form : std::uint8_t { kFused, kMegatron };

float cut_to_bf16(float value) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0xFFFF0000);
}

// To nearest even, for values in the normal range.
float round_to_bits(float value, int bits) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits);
}

std::shared_ptr<const Model> small_model() {
  Json config = find_preset("tiny-gpt-oss").value_or(Json());
  config.update({{"num_hidden_layers", 1},
                 {"hidden_size", kHidden},
                 {"intermediate_size", kWidth},
                 {"num_local_experts", kExperts},
                 {"num_experts_per_tok", 1},
                 {"vocab_size", 9}});
  return std::make_shared<Model>(read_config(config));
}

ContainerTensor place(const Model& model, const StoredTensor& stored, const Numbers& numbers,
                      DType dtype) {
  const int64_t size = size_of(dtype);
  std::string bytes(static_cast<size_t>(volume(stored.shape) * size), '\x7f');
  const Dims strides = row_major_strides(stored.shape);
  for (const Piece& piece : stored.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const auto& [experts, rows, columns] = piece.region;
    const auto& whole = model[piece.parameter].size;
    const int64_t column_stride = piece.stride(kColumn, strides);
    for (int64_t line = 0; line < experts.size * rows.size; ++line) {
      const auto [e, r] = std::div(line, rows.size);
      const char* from = reinterpret_cast<const char*>(
          numbers[piece.parameter].data() + columns.begin +
          ((experts.begin + e) * whole[kRow] + rows.begin + r) * whole[kColumn]);
      char* to = bytes.data() + size * (piece.offset(strides) + e * piece.stride(kExpert, strides) +
                                        r * piece.stride(kRow, strides));
      for (int64_t c = 0; c < columns.size; ++c) {
        std::memcpy(to + c * column_stride * size, from + 4 * c + 4 - size,
                    static_cast<size_t>(size));
      }
    }
  }
  const BlobPtr blob = string_blob(stored.name, bytes);
  return {dtype, stored.shape, {{Box::whole(stored.shape), blob, 0, blob->size()}}};
}

// The forms of the two sides, and a memory limit. The small one cuts matrices that are turned.
class Scans : public testing::TestWithParam<std::tuple<Form, Form, int64_t>> {
 protected:
  Scans() {
    std::minstd_rand random(1);
    for (const Parameter& parameter : model->parameters()) {
      for (float& value : numbers.emplace_back(static_cast<size_t>(parameter.values()))) {
        value = (0.5F + static_cast<float>(random() % 1'000'003) / 1e6F) * (random() % 2 ? 1 : -1);
      }
    }
  }

  std::unique_ptr<Source> store(const Numbers& values, size_t side, DType dtype = DType::kF32,
                                const std::function<void(Container&)>& damage = {}) {
    const Form form = side == 0 ? std::get<0>(GetParam()) : std::get<1>(GetParam());
    const Layout layout =
        form == Form::kFused ? hf_layout(*model) : megatron_layout(*model, {.embedding_rows = 12});
    Container container;
    for (const StoredTensor& stored : layout) {
      container[stored.name] = place(*model, stored, values, dtype);
    }
    if (damage) damage(container);
    return std::make_unique<Source>(model, layout, std::move(container), damage != nullptr);
  }

  std::vector<Difference> compare(const Numbers& other) {
    const auto first = store(numbers, 0);
    const auto second = store(other, 1);
    CheckedReader first_reader(*first);
    CheckedReader second_reader(*second);
    std::vector<ParameterPair> pairs;
    for (size_t index = 0; index < numbers.size(); ++index) pairs.push_back({index, index});
    return compare_values(first_reader, second_reader, pairs, runner);
  }

  std::shared_ptr<const Model> model = small_model();
  size_t gate = model->index(0, "experts.gate");
  size_t up = model->index(0, "experts.up");
  size_t down = model->index(0, "experts.down");
  size_t up_bias = model->index(0, "experts.up.bias");
  Numbers numbers;
  Runner runner{{.threads = 2, .max_memory = std::get<2>(GetParam())}};
};

TEST_P(Scans, EachDifferenceGoesToItsOwnParameter) {
  Numbers other = numbers;
  numbers[up].back() = 1;
  other[up].back() = 1.25;
  other[up][kMatrix + 3] = NAN;
  other[up_bias][kWidth + 1] = 7;
  // A tenth of one expert's rows, moved by one.
  const auto rows = other[down].begin() + 2 * kMatrix;
  std::rotate(rows, rows + kWidth, rows + kMatrix / 10);

  const std::vector<Difference> found = compare(other);
  for (size_t index = 0; index < found.size(); ++index) {
    EXPECT_EQ(found[index].count != 0, index == up || index == up_bias || index == down) << index;
    EXPECT_FALSE(found[index].rounded_to);
  }
  EXPECT_EQ(found[up].count, 2);
  EXPECT_EQ(found[up].largest, 0.25);
  EXPECT_EQ(found[up].non_finite, (std::array<int64_t, 2>{0, 1}));
  EXPECT_GT(found[up].lowest_correlation, 0.999);
  EXPECT_EQ(found[gate].lowest_correlation, 1);
  EXPECT_EQ(found[up_bias].count, 1);
  EXPECT_LT(found[down].lowest_correlation, 0.92);
}

TEST_P(Scans, RoundingIsExactOverAllValues) {
  Numbers other = numbers;
  for (float& value : other[gate]) value = round_to_bits(value, 8);
  for (float& value : other[up]) value = cut_to_bf16(value);
  for (float& value : numbers[up_bias]) value = round_to_bits(value, 11);
  // One expert is left as it was, so its tiles are equal and yet not rounded.
  for (float& value : std::span(other[down]).first(3 * kMatrix)) value = round_to_bits(value, 8);
  std::vector<Difference> found = compare(other);
  EXPECT_EQ(found[gate].rounded_to, DType::kBF16);
  EXPECT_EQ(found[up].rounded_to, std::nullopt);
  EXPECT_EQ(found[up_bias].rounded_to, DType::kF16);
  EXPECT_EQ(found[down].rounded_to, std::nullopt);

  for (float& value : std::span(other[down]).last(kMatrix)) value = round_to_bits(value, 8);
  std::ranges::copy(std::span(other[down]).last(kMatrix), numbers[down].end() - kMatrix);
  std::swap(other[gate].back(), numbers[gate].back());
  found = compare(other);
  EXPECT_EQ(found[down].rounded_to, DType::kBF16);
  EXPECT_EQ(found[gate].rounded_to, std::nullopt) << "each side is rounded somewhere";
}

class OneSide : public Scans {};

TEST_P(OneSide, HealthSaysWhatAndWhere) {
  numbers[up][2 * kMatrix + 5 * kHidden + 200] = INFINITY;
  numbers[up][2 * kMatrix + 150 * kHidden + 1] = NAN;
  numbers[up_bias][kWidth + 9] = NAN;
  std::fill_n(numbers[gate].begin() + kMatrix, 3 * kMatrix - 1, -0.F);
  std::ranges::fill(numbers[model->index(0, "attention.sinks")], 0);
  const auto source = store(numbers, 0, DType::kBF16, [](Container& container) {
    std::erase_if(container, [](const auto& entry) {
      return entry.first == "model.norm.weight" || entry.first == "decoder.final_layernorm.weight";
    });
  });
  CheckedReader reader(*source);
  std::vector<std::string> lines;
  for (const auto& [parameter, cause, detail] : check_health(reader, runner)) {
    lines.push_back(fmt::format("{} {}: {}", parameter, cause, detail));
  }
  EXPECT_THAT(lines,
              testing::ElementsAre(
                  "layers.0.attention.sinks all_zero: every value is zero",
                  "layers.0.experts.gate all_zero: every value of experts 1-2 is zero",
                  "layers.0.experts.up non_finite: 2 of 143360 values are NaN or infinite, the "
                  "first at expert 2, row 5, column 200",
                  "layers.0.experts.up.bias non_finite: 1 of 640 values is NaN or infinite, the "
                  "first at expert 1, element 9",
                  testing::StartsWith("final_norm missing: ")));
  EXPECT_THAT([&] { take_fingerprint(reader, runner); }, fails_with("norm.weight"));
}

TEST_P(OneSide, DigestsFollowRowMajorOrder) {
  const auto source = store(numbers, 0);
  CheckedReader reader(*source);
  const Fingerprint fingerprint = take_fingerprint(reader, runner);
  ASSERT_EQ(fingerprint.parameters.size(), numbers.size());
  for (size_t index = 0; index < numbers.size(); ++index) {
    const Parameter& parameter = (*model)[index];
    const auto [even, odd] = scalar::hash_values(
        {std::as_bytes(std::span(numbers[index])).data(), parameter.values()}, {{0, 1}, 2});
    EXPECT_EQ(fingerprint.parameters.at(parameter.name), even + odd) << index;
  }
}

const auto kForms = testing::Values(Form::kFused, Form::kMegatron);
const auto kMemory = testing::Values(0, 1'000'000);
INSTANTIATE_TEST_SUITE_P(, Scans, testing::Combine(kForms, kForms, kMemory));
INSTANTIATE_TEST_SUITE_P(, OneSide,
                         testing::Combine(kForms, testing::Values(Form::kFused), kMemory));

}  // namespace
}  // namespace reloom
