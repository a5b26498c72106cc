// Measures the kernels against memcpy on one thread, in GB of output per second of CPU time, and
// prints the medians as JSON. An encoder's rate counts its input, in bf16.
// Usage: kernels_bench [AVX2] [WORD]. With a word, only memcpy and the rows that have it run.

#include <fmt/core.h>
#include <hwy/aligned_allocator.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "codecs/deltas.h"
#include "codecs/registry.h"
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
  std::string name;
  std::function<bool(int64_t expert, std::byte* out)> run;
  std::array<double, kRepeats> rates{};
};

// A matrix of one codec, which every expert shares.
class Coded {
 public:
  explicit Coded(CodecPtr codec) : codec_(std::move(codec)) {
    for (size_t plane = 0; plane < codec_->planes.size(); ++plane) {
      const DType dtype = codec_->planes[plane].dtypes.front();
      const Grid grid = codec_->grid(plane, {kMatrix.rows, kMatrix.columns}, dtype);
      std::vector<std::byte>& cells = planes_.emplace_back(grid.rows * grid.line_bytes());
      whole_.planes[plane] = {cells.data(), grid.line_bytes(), dtype, grid.block.rows};
      if (!codec_->plane_name(plane, "matrix.weight").ends_with("g_idx")) continue;
      for (int64_t column = 0; column < kMatrix.columns; ++column) {
        const auto group = static_cast<std::int32_t>(column / kGroup);
        std::memcpy(&cells.at(column * sizeof group), &group, sizeof group);
      }
    }
  }

  // With its loss, as when a model is saved.
  bool encode(const std::byte* values) const {
    Loss loss;
    return codec_->encode(
        {Encoding::kBF16, {{values}, kMatrix.columns * 2}, {}, kMatrix.rows, kMatrix.columns},
        {kPeak}, whole_, codec_->sums_loss ? &loss : nullptr);
  }

  // To bf16, through a band of f32 that stays in the cache.
  bool decode(std::byte* out) {
    const Lines<std::byte> band{{band_.data()}, kMatrix.columns * 4};
    bool fits = true;
    for (int64_t row = 0; row < kMatrix.rows; row += kBand) {
      codec_->decode(whole_.some_rows(row, kBand), band);
      fits &=
          convert_lines({Encoding::kF32, {{band_.data()}, band.stride}, {}, kBand, kMatrix.columns},
                        DType::kBF16, {{out + row * kMatrix.columns * 2}, kMatrix.columns * 2});
    }
    return fits;
  }

  // As many values as an expert has, in whole blocks of every encoding.
  static constexpr Block kMatrix = {4320, 3840};
  static_assert(kMatrix.rows * kMatrix.columns == kValues);
  static constexpr float kPeak = 0.125;

 private:
  static constexpr int64_t kBand = 16;
  static constexpr int64_t kGroup = 128;  // GPTQ's usual.

  CodecPtr codec_;
  std::vector<std::vector<std::byte>> planes_;
  Window whole_{kMatrix, {0, kMatrix.rows}, {0, kMatrix.columns}};
  std::vector<std::byte> band_ = std::vector<std::byte>(kBand * kMatrix.columns * 4);
};

// Searches for a scale take their time from the values, so these look like weights.
void fill_with_weights(std::byte* out) {
  std::mt19937 random(1);
  std::normal_distribution<float> draw(0, Coded::kPeak / 6);
  std::vector<std::uint16_t> pattern(1 << 19);
  for (std::uint16_t& bits : pattern) bits = std::bit_cast<std::uint32_t>(draw(random)) >> 16;
  for (int64_t done = 0; done < kExperts * kValues; done += std::ssize(pattern)) {
    std::memcpy(out + 2 * done, pattern.data(),
                2 * std::min(std::ssize(pattern), kExperts * kValues - done));
  }
}

// For each encoding, in its first dialect. One that is only read decodes planes of zeros.
void add_codec_rows(const std::byte* weights, std::vector<Row>& rows) {
  for (const CodecPtr& codec : codecs()) {
    const std::string name = codec->needs_rows ? codec->dialect : codec->name;
    if (std::ranges::count(rows, "decode_" + name, &Row::name) > 0) continue;
    const auto coded = std::make_shared<Coded>(codec);
    if (codec->writing == Codec::Writing::kByEncoding) {
      rows.push_back({"encode_" + name, [=](int64_t expert, std::byte* /*out*/) {
                        return coded->encode(weights + expert * kBytes);
                      }});
    }
    rows.push_back(
        {"decode_" + name, [=](int64_t /*expert*/, std::byte* out) { return coded->decode(out); }});
  }
}

// The same weights a step of training later, and the deltas that lead there.
class Stepped {
 public:
  // Steps are of one, or with `wide` as often above n as 1/n.
  Stepped(const std::byte* weights, double share, bool wide) : before_(weights) {
    std::memcpy(after_.get(), weights, kExperts * kBytes);
    std::mt19937 random(1);
    std::geometric_distribution<int64_t> gap(share);
    for (int64_t at = gap(random); at < kExperts * kValues; at += 1 + gap(random)) {
      std::uint16_t bits = 0;
      std::memcpy(&bits, &after_[2 * at], 2);
      const auto step = wide ? 4096 / (1 + random() % 4096) : 1;
      bits = random() % 2 == 0 ? bits + step : bits - step;
      std::memcpy(&after_[2 * at], &bits, 2);
    }
    for (int64_t expert = 0; expert < kExperts; ++expert) {
      std::vector<std::byte>& delta = deltas_.emplace_back(kBytes / 16);
      const auto found = find_delta(before(expert), after(expert), 2, delta);
      if (!found) fail("a delta is too large");
      delta.resize(found->size);
    }
  }

  bool find(int64_t expert, std::byte* out) const {
    return find_delta(before(expert), after(expert), 2, {out, kBytes}).has_value();
  }

  bool apply(int64_t expert, std::byte* out) const {
    return apply_delta(deltas_[expert], 2, {out, kBytes}) > 0;
  }

  // The snapshot goes to and fro, so that each pass has as many changes.
  bool advance(int64_t expert, std::byte* out) {
    if (!snapshot_) {
      snapshot_ = random_bytes(kExperts * kBytes, 0, 0);
      std::memcpy(snapshot_.get(), before_, kExperts * kBytes);
    }
    const bool forth = calls_++ / kExperts % 2 == 0;
    return advance_snapshot({&snapshot_[expert * kBytes], kBytes},
                            forth ? after(expert) : before(expert), 2, {out, kBytes})
        .has_value();
  }

 private:
  using Memory = hwy::AlignedFreeUniquePtr<std::byte[]>;

  [[nodiscard]] std::span<const std::byte> before(int64_t expert) const {
    return {before_ + expert * kBytes, kBytes};
  }
  [[nodiscard]] std::span<const std::byte> after(int64_t expert) const {
    return {&after_[expert * kBytes], kBytes};
  }

  const std::byte* before_;
  Memory after_ = random_bytes(kExperts * kBytes, 0, 0);
  Memory snapshot_;
  int64_t calls_ = 0;
  std::vector<std::vector<std::byte>> deltas_;
};

// They are made on first use, in a pass that the median leaves out.
void add_delta_rows(const std::byte* weights, std::vector<Row>& rows) {
  for (const bool dense : {false, true}) {
    const auto stepped = [=, made = std::make_shared<std::optional<Stepped>>()]() -> Stepped& {
      return *made ? **made : made->emplace(weights, dense ? 0.02 : 0.002, dense);
    };
    const auto add = [&](const char* name, auto method) {
      rows.push_back(
          {fmt::format("delta_{}{}", name, dense ? "_dense" : ""),
           [=](int64_t expert, std::byte* out) { return (stepped().*method)(expert, out); }});
    };
    add("find", &Stepped::find);
    add("snapshot", &Stepped::advance);
    add("apply", &Stepped::apply);
  }
}

void measure(std::string_view word) {
  const auto codes = random_bytes(kExperts * kValues / 2, 0, 255);
  const auto scales = random_bytes(kExperts * kValues / kMxfp4Block, 116, 124);
  const auto plain = random_bytes(kExperts * kBytes, 0, 0);
  fill_with_weights(plain.get());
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

  add_codec_rows(plain.get(), rows);
  add_delta_rows(plain.get(), rows);
  std::erase_if(rows, [&](const Row& row) {
    return row.name != "memcpy" && row.name.find(word) == std::string::npos;
  });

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
    const bool restricted = argc > 1 && std::string_view(argv[1]) == "AVX2";
    const int word = restricted ? 2 : 1;
    if (argc > word + 1) reloom::fail("usage: kernels_bench [AVX2] [WORD]");
    if (restricted) reloom::restrict_to_avx2();
    reloom::measure(argc > word ? argv[word] : "");
    return 0;
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    std::fputc('\n', stderr);
    return 2;
  }
}
