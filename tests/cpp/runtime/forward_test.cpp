#include "runtime/forward.h"

#include "checkpoint/checkpoint.h"
#include "containers/safetensors.h"
#include "models/modules/decoder.h"
#include "open/open.h"
#include "support/testing.h"

namespace reloom {
namespace {

using Floats = std::vector<float>;

template <typename Value>
std::vector<Value> values_of(const ContainerTensor& tensor) {
  std::vector<Value> values(volume(tensor.shape));
  tensor.chunks[0].blob->read(tensor.chunks[0].offset, std::as_writable_bytes(std::span(values)));
  return values;
}

Floats logits_of(const Checkpoint& checkpoint, const Tokens& tokens, const RunOptions& run = {}) {
  Runner runner(run);
  CheckedReader reader(*checkpoint.source);
  const Tensor logits = compute_logits(reader, tokens, runner);
  const auto* first = reinterpret_cast<const float*>(logits.data.get());
  return {first, first + volume(Dims(logits.info.shape))};
}

Checkpoint packed_model() { return open_checkpoint(fixture("hf/gpt-oss-mxfp4"), {}); }

TEST(Forward, EveryMegatronFixtureGivesItsReferenceAndItsTwinsBits) {
  int fixtures = 0;
  for (const fs::path& home : fs::directory_iterator(fixture("megatron"))) {
    SCOPED_TRACE(home);
    const Container stored = read_safetensors(open_blob(home / "hf_logits.safetensors")).tensors;
    const Tokens tokens{stored.at("input_ids").shape[0],
                        values_of<int64_t>(stored.at("input_ids"))};
    const Floats logits = logits_of(open_checkpoint(home / "megatron", {home / "hf"}), tokens);
    EXPECT_THAT(logits, testing::Pointwise(testing::FloatNear(1e-4F),
                                           values_of<float>(stored.at("logits"))));
    EXPECT_EQ(logits, logits_of(open_checkpoint(home / "hf", {}), tokens));
    ++fixtures;
  }
  EXPECT_GT(fixtures, 0);
}

TEST(Forward, BitsDependOnNeitherResourcesNorOtherTokens) {
  const Checkpoint model = packed_model();
  // Enough for several batches of experts.
  Tokens tokens{2, std::vector<int64_t>(600)};
  for (int64_t i = 0; i < std::ssize(tokens.ids); ++i) tokens.ids[i] = i * i % 61;
  const Floats all = logits_of(model, tokens, {.threads = 1});
  EXPECT_EQ(logits_of(model, tokens, {.threads = 5}), all);
  EXPECT_EQ(logits_of(model, tokens, {.max_memory = 1'000'000}), all);

  const Floats start = logits_of(model, {1, {&tokens.ids[300], &tokens.ids[320]}});
  const auto second = all.begin() + std::ssize(all) / 2;
  EXPECT_EQ(start, Floats(second, second + std::ssize(start)));
}

TEST(Forward, RefusesBadTokens) {
  const Checkpoint model = packed_model();
  const auto run = [&](const Tokens& tokens) { return [&, tokens] { logits_of(model, tokens); }; };
  const int64_t vocab = model.model().settings()[kVocab];
  EXPECT_THAT(run({1, {}}), fails_with("no tokens"));
  EXPECT_THAT(run({2, {1, 2, 3}}), fails_with("3 tokens do not make 2 sequences"));
  EXPECT_THAT(run({0, {1}}), fails_with("0 sequences"));
  EXPECT_THAT(run({1, {1, -1}}), fails_with("token 1 of sequence 0 is -1"));
  EXPECT_THAT(run({2, {1, vocab}}), fails_with("token 0 of sequence 1"));
}

TEST(Forward, StopsWhenAsked) {
  EXPECT_THROW(logits_of(packed_model(), {1, {1}}, {.should_stop = [] { return true; }}),
               Cancelled);
}

TEST(Forward, NoticesDamageInARecordThatItReadsPartOf) {
  const ScratchFolder scratch;
  fs::copy(fixture("megatron/gptoss_square_ep2/megatron"), scratch.path(),
           fs::copy_options::recursive);
  fs::path file;
  int64_t position = 0;
  {
    const Checkpoint intact = open_checkpoint(scratch.path(), {});
    const SourceChunk& embedding = *intact.source->fragments(0, 0).front().values;
    file = embedding.blob().name();
    position = embedding.payload().offset;
  }
  std::string bytes = read_file(file, kGiB);
  bytes[position] ^= 1;
  fs::remove(file);
  write_file(file, bytes, false);
  EXPECT_THAT([&] { logits_of(open_checkpoint(scratch.path(), {}), {1, {3}}); }, fails_with("CRC"));
}

}  // namespace
}  // namespace reloom
