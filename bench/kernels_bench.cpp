// Measures the kernels against memcpy on one thread, in GB of output per second of CPU time, and
// prints the medians as JSON. Usage: kernels_bench [AVX2]

#include <fmt/core.h>
#include <hwy/aligned_allocator.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <ctime>
#include <exception>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "kernels/kernels.h"

namespace reloom {
namespace {

using std::int64_t;

// The gate and up projections of a gpt-oss-20b expert.
constexpr int64_t kRows = 5760;
constexpr int64_t kColumns = 2880;
constexpr int64_t kValues = kRows * kColumns;
constexpr int64_t kBytes = kValues * 2;
// 530 MB of output and at least 140 MB of input in a pass, far beyond the caches.
constexpr int64_t kExperts = 16;
constexpr size_t kRepeats = 5;

// Bytes drawn from [low, high], with every page touched.
auto random_bytes(int64_t size, int low, int high) {
  auto bytes = hwy::AllocateAligned<std::byte>(static_cast<size_t>(size));
  if (!bytes) fail("cannot allocate {}", format_size(size));
  std::mt19937 random(1);
  std::uniform_int_distribution<int> draw(low, high);
  std::vector<std::byte> pattern(1 << 20);
  for (std::byte& byte : pattern) byte = static_cast<std::byte>(draw(random));
  for (int64_t done = 0; done < size; done += std::ssize(pattern)) {
    std::copy_n(pattern.data(), std::min(std::ssize(pattern), size - done), bytes.get() + done);
  }
  return bytes;
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

struct Row {
  std::string_view name;
  std::function<bool(int64_t expert, std::byte* out)> run;
  std::array<double, kRepeats> rates{};
};

void measure() {
  const auto codes = random_bytes(kExperts * kValues / 2, 0, 255);
  const auto scales = random_bytes(kExperts * kValues / kMxfp4Block, 116, 124);
  const auto plain = random_bytes(kExperts * kBytes, 0x30, 0x3F);
  const auto output = random_bytes(kExperts * kBytes, 0, 0);

  const auto packed = [&](int64_t expert) {
    return SourceLines{Encoding::kMxfp4,
                       {{&codes[expert * kValues / 2]}, kColumns / 2},
                       {{&scales[expert * kValues / kMxfp4Block]}, kColumns / kMxfp4Block},
                       kRows,
                       kColumns};
  };
  constexpr DType kTo = DType::kBF16;
  std::vector<Row> rows = {
      {"memcpy",
       [&](int64_t expert, std::byte* out) {
         std::memcpy(out, &plain[expert * kBytes], kBytes);
         return true;
       }},
      {"decode",
       [&](int64_t expert, std::byte* out) {
         return convert_lines(packed(expert), kTo, {{out}, kColumns * 2});
       }},
      {"decode_transpose",
       [&](int64_t expert, std::byte* out) {
         return transpose_lines(packed(expert), kTo, {{out}, kRows * 2});
       }},
      {"interleave_transpose",
       [&](int64_t expert, std::byte* out) {
         const std::byte* gate = &plain[expert * kBytes];
         const Lines<const std::byte> in{{gate, gate + kBytes / 2}, kColumns * 2, 2};
         return transpose_lines({Encoding::kBF16, in, {}, kRows, kColumns}, kTo,
                                {{out}, kRows * 2});
       }},
      {"deinterleave_transpose",
       [&](int64_t expert, std::byte* out) {
         const Lines<const std::byte> in{{&plain[expert * kBytes]}, kRows * 2};
         return transpose_lines({Encoding::kBF16, in, {}, kColumns, kRows}, kTo,
                                {{out, out + kBytes / 2}, kColumns * 2, 2});
       }},
      {"cast",
       [&](int64_t expert, std::byte* out) {
         // An f32 matrix takes the room of two, so the input is read twice over.
         const Lines<const std::byte> in{{&plain[2 * expert % kExperts * kBytes]}, kColumns * 4};
         return convert_lines({Encoding::kF32, in, {}, kRows, kColumns}, kTo,
                              {{out}, kColumns * 2});
       }},
  };

  // Rows take turns, so that a busy spell of the machine weighs on all of them.
  for (size_t repeat = 0; repeat < kRepeats; ++repeat) {
    for (Row& row : rows) {
      const double start = cpu_seconds();
      for (int64_t expert = 0; expert < kExperts; ++expert) {
        if (!row.run(expert, &output[expert * kBytes])) fail("{} overflowed", row.name);
      }
      row.rates[repeat] = 1e-9 * kExperts * kBytes / (cpu_seconds() - start);
    }
  }

  std::vector<std::string> medians;
  for (Row& row : rows) {
    std::ranges::sort(row.rates);
    medians.push_back(fmt::format(R"("{}": {:.2f})", row.name, row.rates[kRepeats / 2]));
  }
  fmt::print("{{\"target\": \"{}\", \"rows\": {{{}}}}}\n", simd_target(), join(medians, ", "));
}

void restrict_to_avx2() {
  hwy::DisableTargets(HWY_AVX2 - 1);  // Better targets have lower bits.
  if (simd_target() != "AVX2") fail("this CPU has no AVX2");
}

}  // namespace
}  // namespace reloom

int main(int argc, char** argv) {
  try {
    if (argc > 2 || (argc == 2 && std::string_view(argv[1]) != "AVX2")) {
      reloom::fail("usage: kernels_bench [AVX2]");
    }
    if (argc == 2) reloom::restrict_to_avx2();
    reloom::measure();
    return 0;
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    std::fputc('\n', stderr);
    return 2;
  }
}
