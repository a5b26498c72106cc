// Random tensors are flattened as ZeRO does it, a value at a time, and must be found again.

#include "open/deepspeed_flat.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/crc32.h"
#include "base/json.h"
#include "layouts/carried.h"
#include "models/carried.h"
#include "source/checked_reader.h"
#include "support/testing.h"

namespace reloom::deepspeed {
namespace {

using Values = std::vector<float>;
constexpr float kFiller = -1;
constexpr int64_t kMargin = 3;  // Values of other records, before and after.

// A rank's file, which counts the reads of each value.
class RankFile final : public Blob {
 public:
  explicit RankFile(Values values)
      : Blob("rank", std::ssize(values) * 4), content(std::move(values)), reads(content.size()) {}

  Values content;
  mutable std::vector<int> reads;

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), content.data() + offset / 4, out.size());
    for (int64_t at = offset; at < offset + std::ssize(out); at += 4) ++reads[at / 4];
  }
};

struct RandomSave {
  RandomSave(unsigned seed, bool stage_three) : random(seed), striped(stage_three) {
    const int64_t ranks = draw(1, 9);
    for (int64_t left = draw(1, 3); left > 0; --left) {
      const std::vector<Values> pieces = flatten(ranks);
      Partitions& group = partitions.emplace_back();
      for (const Values& piece : pieces) group.add(stored(piece));
    }
  }

  int64_t draw(int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  }

  const Values& add_tensor() {
    NamedShape tensor{fmt::format("t{}", draw(0, int64_t{1} << 60)), {}};
    for (int64_t axes = draw(0, 4); axes > 0; --axes) tensor.shape.push_back(draw(1, 5));
    Values& values = expected[tensor.name];
    for (int64_t left = volume(tensor.shape); left > 0; --left) values.push_back(next++);
    groups.back().push_back(tensor);
    return values;
  }

  std::vector<Values> flatten(int64_t ranks) {
    groups.emplace_back();
    paddings.emplace_back();
    std::vector<Values> pieces(ranks);
    Values whole;
    const auto deal = [&](size_t multiple, bool keep_padding) {
      const size_t used = whole.size();
      while (whole.size() % multiple != 0) whole.push_back(kFiller);
      for (size_t at = 0; at < (keep_padding ? whole.size() : used); ++at) {
        pieces[at / (whole.size() / ranks)].push_back(whole[at]);
      }
      whole.clear();
    };
    for (int64_t left = draw(1, 6); left > 0; --left) {
      std::ranges::copy(add_tensor(), std::back_inserter(whole));
      if (striped) deal(ranks, true);
      paddings.back().push_back(striped || left == 1 ? 0 : draw(0, 2));
      whole.insert(whole.end(), paddings.back().back(), kFiller);
    }
    if (!striped) deal(2 * ranks, draw(0, 1) == 1);
    return pieces;
  }

  ContainerTensor stored(Values piece) {
    const int64_t count = std::ssize(piece);
    const Checksum checksum{kMargin * 4, count * 4, crc32(std::as_bytes(std::span(piece)))};
    piece.insert(piece.begin(), kMargin, kFiller);
    piece.insert(piece.end(), kMargin, kFiller);
    files.push_back(std::make_shared<RankFile>(std::move(piece)));
    Chunk chunk{Box::whole({count}), files.back(), checksum.offset, checksum.length};
    chunk.checksum = checksum;
    return {DType::kF32, {count}, {chunk}};
  }

  [[nodiscard]] Container cut() const {
    return striped ? cut_striped_groups(groups, partitions)
                   : cut_joined_groups(groups, partitions, paddings);
  }

  // In random parts and order.
  std::map<std::string, Values> read_all() {
    Container container = cut();
    std::vector<CarriedTensor> tensors;
    for (const auto& [name, tensor] : container) tensors.push_back({name, tensor.shape});
    const auto model = carried_model(Json::object(), tensors);
    const Source source(model, carried_layout(*model), std::move(container));
    std::vector<std::pair<const SourceChunk*, Range>> parts;
    std::map<std::string, Values> found;
    for (const SourceChunk& chunk : source.chunks()) {
      const int64_t count = volume(chunk.box().shape);
      found[chunk.tensor_name()].resize(count);
      for (int64_t at = 0; at < count; at = parts.back().second.end()) {
        parts.emplace_back(&chunk, Range{at, draw(1, count - at)});
      }
    }
    std::ranges::shuffle(parts, random);
    CheckedReader reader(source);
    for (const auto& [chunk, range] : parts) {
      const auto out = std::span(found[chunk->tensor_name()]).subspan(range.begin, range.size);
      reader.read(*chunk, chunk->payload().offset + range.begin * 4, std::as_writable_bytes(out));
    }
    reader.settle();
    EXPECT_EQ(reader.unsettled(), 0);
    return found;
  }

  std::mt19937 random;
  bool striped;
  float next = 1;
  Groups groups;
  std::vector<std::vector<int64_t>> paddings;
  std::vector<Partitions> partitions;
  std::vector<std::shared_ptr<RankFile>> files;
  std::map<std::string, Values> expected;
};

TEST(DeepSpeedFlat, EveryValueIsFoundAndReadOnce) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomSave save(seed, seed % 2 == 1);
    ASSERT_EQ(save.read_all(), save.expected);
    for (const auto& file : save.files) {
      ASSERT_LE(std::ranges::max(file->reads), 1);
      ASSERT_EQ(file->reads.front() + file->reads.back(), 0);
    }
  }
}

TEST(DeepSpeedFlat, AChangedValueFailsItsCrc) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    RandomSave save(seed, seed % 2 == 1);
    const auto lost = static_cast<float>(save.draw(1, static_cast<int64_t>(save.next) - 1));
    for (const auto& file : save.files) std::ranges::replace(file->content, lost, 0.5F);
    EXPECT_THAT([&] { save.read_all(); }, fails_with("is damaged"));
  }
}

TEST(DeepSpeedFlat, PartitionsOfAnotherModelAreRefused) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    RandomSave save(seed, seed % 2 == 1);
    save.groups.back().push_back({"more", {18}});
    save.paddings.back().push_back(0);
    EXPECT_THAT([&] { return save.cut(); }, fails_with("different runs"));
  }
}

}  // namespace
}  // namespace reloom::deepspeed
