// Where each value lands, and that nothing else is touched.

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <random>
#include <span>
#include <tuple>
#include <vector>

#include "base/checked.h"
#include "kernels/every_target.h"
#include "kernels/scalar.h"
#include "support/testing.h"

namespace reloom {
namespace {

constexpr std::array kEncodings = {Encoding::kBF16, Encoding::kF16, Encoding::kF32,
                                   Encoding::kMxfp4};
constexpr std::array kDTypes = {DType::kBF16, DType::kF16, DType::kF32};
constexpr int kGuard = 0xA5;

struct Spacing {
  int ways = 1;
  int64_t gap = 0;    // Bytes between lines.
  int64_t slack = 0;  // Bytes after the last line, which set the alignment.
};

// Lines among guard bytes. With no slack, touching anything past the last line faults.
class Matrix {
 public:
  Matrix(int64_t count, int64_t line_size, const Spacing& spacing) {
    const int64_t page = ::sysconf(_SC_PAGESIZE);
    const int64_t stride = line_size + spacing.gap;
    const int64_t span = count * stride - spacing.gap + spacing.slack;
    const int64_t size = round_up(span + 1, page);
    mapped_ = static_cast<size_t>(size + page);
    void* start = ::mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) fail("cannot map {} bytes", mapped_);
    bytes = {static_cast<std::byte*>(start), static_cast<size_t>(size)};
    if (::mprotect(bytes.data() + size, page, PROT_NONE) != 0) fail("cannot protect a page");
    std::memset(bytes.data(), kGuard, bytes.size());
    std::byte* first = bytes.data() + size - span;
    lines = {{first, spacing.ways == 2 ? first + ceil_div(count, 2) * stride : nullptr},
             stride,
             spacing.ways};
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  ~Matrix() { ::munmap(bytes.data(), mapped_); }

  Lines<const std::byte> randomized(std::mt19937& random) {
    for (size_t i = 0; i < bytes.size(); i += sizeof(std::uint32_t)) {
      const auto word = static_cast<std::uint32_t>(random());
      std::memcpy(&bytes[i], &word, sizeof(word));
    }
    return {{lines.base[0], lines.base[1]}, lines.stride, lines.ways};
  }

  std::span<std::byte> bytes;
  Lines<std::byte> lines;

 private:
  size_t mapped_;
};

struct Case {
  Encoding from;
  DType to;
  int64_t count;
  int64_t length;
  Spacing source;
  Spacing target;
};

void expect_placed(const Case& test, bool transposed, std::mt19937& random) {
  const bool packed = test.from == Encoding::kMxfp4;
  const int64_t length = packed ? round_up(test.length, kMxfp4Block) : test.length;
  SCOPED_TRACE(fmt::format("{} to {}, {} x {}, ways {} and {}, transposed: {}", name_of(test.from),
                           name_of(test.to), test.count, length, test.source.ways, test.target.ways,
                           transposed));
  Matrix values(test.count, packed ? length / 2 : length * size_of(exact_dtype(test.from)),
                test.source);
  Matrix scales(test.count, length / kMxfp4Block, test.source);
  const SourceLines in{test.from, values.randomized(random),
                       packed ? scales.randomized(random) : Lines<const std::byte>{}, test.count,
                       length};

  const int64_t size = size_of(test.to);
  const int64_t out_count = transposed ? length : test.count;
  const int64_t out_size = (transposed ? test.count : length) * size;
  const Matrix expected(out_count, out_size, test.target);
  bool fits = true;
  for (int64_t row = 0; row < test.count; ++row) {
    for (int64_t column = 0; column < length; ++column) {
      std::byte* place = transposed ? expected.lines.line(column) + row * size
                                    : expected.lines.line(row) + column * size;
      fits &= scalar::convert_values(in, row, column, column + 1, test.to, place);
    }
  }

  const Matrix found(out_count, out_size, test.target);
  EXPECT_EQ((transposed ? transpose_lines : convert_lines)(in, test.to, found.lines), fits);
  EXPECT_EQ(std::memcmp(found.bytes.data(), expected.bytes.data(), found.bytes.size()), 0);
}

using Placement = EveryTarget;

TEST_P(Placement, InterleavesGateAndUp) {
  const std::array<std::uint16_t, 6> gate = {1, 2, 3, 4, 5, 6};
  const std::array<std::uint16_t, 6> up = {11, 12, 13, 14, 15, 16};
  std::array<std::uint16_t, 12> fused{};
  const Lines<const std::byte> both{
      {std::as_bytes(std::span(gate)).data(), std::as_bytes(std::span(up)).data()}, 6, 2};
  const SourceLines in{Encoding::kBF16, both, {}, 4, 3};
  std::byte* out = std::as_writable_bytes(std::span(fused)).data();

  EXPECT_TRUE(convert_lines(in, DType::kBF16, {{out}, 6}));
  EXPECT_THAT(fused, testing::ElementsAre(1, 2, 3, 11, 12, 13, 4, 5, 6, 14, 15, 16));
  EXPECT_TRUE(transpose_lines(in, DType::kBF16, {{out}, 8}));
  EXPECT_THAT(fused, testing::ElementsAre(1, 11, 4, 14, 2, 12, 5, 15, 3, 13, 6, 16));
}

TEST_P(Placement, RandomShapes) {
  for (unsigned seed = 0; seed < 240; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    std::mt19937 random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    const auto spacing = [&] {
      return Spacing{static_cast<int>(1 + below(2)), below(2) * below(70), below(2) * below(64)};
    };
    const int64_t count = 1 + below(below(4) == 0 ? 600 : 40);
    const Case test{kEncodings[seed % 4], kDTypes[seed % 3], count,
                    1 + below(140),       spacing(),         spacing()};
    expect_placed(test, false, random);
    expect_placed(test, true, random);
  }
}

// Outputs that span megabytes are written past the cache, a whole cache line at a time.
TEST_P(Placement, StripsOfLargeOutputs) {
  std::mt19937 random(1);
  for (const int64_t stride : {32768, 32771}) {
    for (const int64_t count : {5, 32, 256, 545}) {
      for (const int64_t slack : {0, 1, 34}) {
        const DType to = kDTypes[random() % 3];
        const Spacing target{static_cast<int>(1 + random() % 2), stride - count * size_of(to),
                             slack};
        expect_placed({kEncodings[random() % 4], to, count, 75, {2}, target}, true, random);
      }
    }
  }
}

TEST_P(Placement, TranspositionReportsOneOverflowInAnyTile) {
  constexpr int64_t kCount = 300;
  constexpr int64_t kLength = 70;
  std::vector<std::byte> out(kCount * kLength * 2);
  for (const int64_t position :
       {int64_t{0}, kLength - 1, 100 * kLength + 40, kCount * kLength - 1}) {
    std::vector<float> values(kCount * kLength, 1);
    const SourceLines in{Encoding::kF32,
                         {{std::as_bytes(std::span(values)).data()}, kLength * 4},
                         {},
                         kCount,
                         kLength};
    EXPECT_TRUE(transpose_lines(in, DType::kF16, {{out.data()}, kCount * 2}));
    values[position] = 1e5F;
    EXPECT_FALSE(transpose_lines(in, DType::kF16, {{out.data()}, kCount * 2}));
  }
}

TEST_P(Placement, EmptyAndInvalidRequests) {
  for (const auto kernel : {convert_lines, transpose_lines}) {
    EXPECT_TRUE(kernel({Encoding::kBF16, {}, {}, 0, 64}, DType::kBF16, {}));
    EXPECT_TRUE(kernel({Encoding::kBF16, {}, {}, 64, 0}, DType::kBF16, {}));
    EXPECT_THAT([&] { std::ignore = kernel({}, DType::kU8, {}); }, fails_with("to u8"));
    const SourceLines ragged{Encoding::kMxfp4, {}, {}, 1, 48};
    EXPECT_THAT([&] { std::ignore = kernel(ragged, DType::kF32, {}); }, fails_with("whole blocks"));
  }
}

INSTANTIATE_TEST_SUITE_P(, Placement, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
