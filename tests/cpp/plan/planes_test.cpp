// A quantized tensor's planes, however a container holds them.

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "base/crc32.h"
#include "base/json.h"
#include "codecs/registry.h"
#include "layouts/carried.h"
#include "models/carried.h"
#include "source/flat.h"
#include "support/tensors.h"
#include "support/testing.h"

namespace reloom {
namespace {

constexpr int64_t kRows = 24;
constexpr int64_t kColumns = 64;
constexpr int64_t kGroup = 32;

// One matrix in GPTQ's second version, with zero points of 0.
class Planes : public testing::Test {
 protected:
  Planes() {
    std::mt19937 random(3);
    for (std::uint32_t& word : codes_) word = random();
    std::iota(scales_.begin(), scales_.end(), 1.0F);
    container_["m.qweight"] = tensor_of(DType::kI32, {kColumns / 8, kRows}, codes_);
    container_["m.scales"] = tensor_of(DType::kF32, {kColumns / kGroup, kRows}, scales_);
    container_["m.qzeros"] =
        tensor_of(DType::kI32, {kColumns / kGroup, kRows / 8}, std::vector<std::uint32_t>(6));
  }

  [[nodiscard]] std::vector<float> expected() const {
    std::vector<float> values;
    for (int64_t row = 0; row < kRows; ++row) {
      for (int64_t at = 0; at < kColumns; ++at) {
        const std::uint32_t code = codes_[at / 8 * kRows + row] >> (at % 8 * 4) & 15;
        values.push_back(static_cast<float>(code) * scales_[at / kGroup * kRows + row]);
      }
    }
    return values;
  }

  [[nodiscard]] Source source() const {
    const auto declared = declared_codecs(parse_json(R"({"quantization_config":
        {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32, "sym": false}})"));
    const CodecPtr codec = find_codec(declared, container_, "m.weight");
    const auto model = carried_model({{"model_type", "any"}},
                                     {{"m.weight", values_shape(*codec, container_, "m.weight")}});
    Layout layout = carried_layout(*model);
    layout.front().codec = codec;
    return {model, layout, container_};
  }

  // In runs that start and end within rows and words.
  [[nodiscard]] std::vector<float> gathered() const {
    const Source opened = source();
    CheckedReader reader(opened);
    Worker worker{Gatherer(reader)};
    std::vector<float> values(kRows * kColumns);
    for (int64_t first = 0; first < std::ssize(values); first += 333) {
      gather_flat(worker, opened.model(), 0, intersect({first, 333}, {0, std::ssize(values)}),
                  DType::kF32, reinterpret_cast<std::byte*>(&values[first]));
    }
    reader.settle();
    return values;
  }

  // As four chunks, which are strided views of the same bytes.
  void shard_codes() {
    ContainerTensor& tensor = container_["m.qweight"];
    const Chunk whole = tensor.chunks.front();
    tensor.chunks.clear();
    for (const Range rows : {Range{0, 3}, Range{3, 5}}) {
      for (const Range columns : {Range{7, 17}, Range{0, 7}}) {
        Chunk& chunk = tensor.chunks.emplace_back(whole);
        chunk.box = {{rows.begin, columns.begin}, {rows.size, columns.size}};
        chunk.offset = (rows.begin * kRows + columns.begin) * 4;
        chunk.length -= chunk.offset;
        chunk.strides = {kRows, 1};
      }
    }
  }

  void record_crc(std::uint32_t damage) {
    for (Chunk& chunk : container_["m.qweight"].chunks) {
      chunk.checksum = {0, chunk.blob->size(), crc32(std::as_bytes(std::span(codes_))) ^ damage};
    }
  }

  std::vector<std::uint32_t> codes_ = std::vector<std::uint32_t>(kRows * kColumns / 8);
  std::vector<float> scales_ = std::vector<float>(kRows * kColumns / kGroup);
  Container container_;
};

TEST_F(Planes, MayBeShardedOrColumnMajor) {
  EXPECT_EQ(gathered(), expected());
  shard_codes();
  std::vector<float> turned;
  for (int64_t row = 0; row < kRows; ++row)
    turned.insert(turned.end(), {scales_[row], scales_[kRows + row]});
  container_["m.scales"] = tensor_of(DType::kF32, {2, kRows}, turned);
  container_["m.scales"].chunks.front().strides = {1, 2};
  EXPECT_EQ(gathered(), expected());
  container_["m.qweight"].chunks.pop_back();
  EXPECT_THAT([&] { return gathered(); }, fails_with("m.qweight leave a hole at element [3, 0]"));
}

TEST_F(Planes, PassTheirCrcs) {
  for (const bool sharded : {false, true}) {
    if (sharded) shard_codes();
    record_crc(0);
    EXPECT_EQ(gathered(), expected());
    record_crc(1);
    EXPECT_THAT([&] { return gathered(); },
                fails_with("is damaged: the record of tensor m.qweight"));
  }
}

TEST_F(Planes, AreDecodedByTheirBlobToo) {
  const Source opened = source();
  std::vector<float> values = expected();
  const auto middle = std::span(values).subspan(37, 900);
  std::ranges::fill(middle, -1);
  opened.fragments(0, 0).front().values->blob().read(37 * sizeof(float),
                                                     std::as_writable_bytes(middle));
  EXPECT_EQ(values, expected());
}

}  // namespace
}  // namespace reloom
