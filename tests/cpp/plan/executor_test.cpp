#include "plan/executor.h"

#include <random>

#include "base/json.h"
#include "containers/torch_archive.h"
#include "layouts/hf.h"
#include "models/config.h"
#include "support/testing.h"

namespace reloom {
namespace {

// A small GPT-OSS in memory, planned as a file of torch records and a file of MXFP4 planes.
class Executing : public testing::Test {
 protected:
  Executing()
      : model_(std::make_shared<Model>(read_config(parse_json(R"({"model_type": "gpt_oss",
          "num_hidden_layers": 1, "vocab_size": 2048, "hidden_size": 256, "intermediate_size": 128,
          "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
          "num_local_experts": 4, "num_experts_per_tok": 2})")))),
        source_(model_, hf_layout(*model_), random_container()),
        layout_(hf_layout(*model_, {ExpertForm::kPacked})),
        tensors_(output_tensors(source_, layout_, DType::kF32)) {
    for (const OutputTensor& tensor : tensors_) {
      const Box whole = Box::whole(tensor.stored->shape);
      if (!tensor.encodes) {
        files_[0].append({&tensor, whole,
                          std::make_shared<Frame>(torch_tensor_frame(tensor.dtype, whole.shape))});
        continue;
      }
      files_[1].append({&tensor, whole});
    }
    files_[1].link_planes();
  }

  [[nodiscard]] Container random_container() const {
    std::mt19937 random(1);
    Container container;
    for (const StoredTensor& stored : hf_layout(*model_)) {
      std::string bytes(static_cast<size_t>(2 * volume(stored.shape)), '\0');
      for (char& byte : bytes) byte = static_cast<char>(random() & 0xBF);  // All finite.
      const Chunk chunk{Box::whole(stored.shape), string_blob(stored.name, bytes), 0,
                        std::ssize(bytes)};
      container[stored.name] = {DType::kBF16, stored.shape, {chunk}};
    }
    return container;
  }

  Written write(const fs::path& folder, int64_t memory, const RunOptions& run, Journal* journal) {
    const std::vector<Task> tasks = plan_tasks(files_, {0, 2}, BandLimits(memory));
    CheckedReader reader(source_);
    Runner runner(run);
    return write_planned_files(reader, {files_, tasks, folder, false, nullptr, journal}, runner);
  }

  // Until its journal has grown.
  void write_some(int64_t memory) {
    Journal journal(journals_.path(), "first", false);
    const RunOptions run{.threads = 2, .should_stop = [&] { return journal.has_grown(); }};
    EXPECT_THROW(write(folder_.path(), memory, run, &journal), Cancelled);
  }

  // Gives the bytes that were skipped.
  int64_t finish_and_check(int64_t memory, bool flushed = false) {
    Journal journal(journals_.path(), "second", flushed);
    const Written written = write(folder_.path(), memory, {.threads = 4}, &journal);
    const ScratchFolder plain;
    const Written expected = write(plain.path(), kGiB, {.threads = 1}, nullptr);
    for (const PlannedFile& file : files_) {
      EXPECT_TRUE(read_file(folder_ / file.path, kGiB) == read_file(plain / file.path, kGiB))
          << file.path;
    }
    const double errors = expected.losses.by_kind.at("experts.down").loss.errors;
    EXPECT_NEAR(written.losses.by_kind.at("experts.down").loss.errors, errors, 1e-4 * errors);
    return written.skipped_bytes;
  }

  static constexpr int64_t kTight = 256 * kKiB;
  std::shared_ptr<const Model> model_;
  Source source_;
  Layout layout_;
  std::vector<OutputTensor> tensors_;
  std::vector<PlannedFile> files_ = {{"records", ""}, {"planes", "a header"}};
  ScratchFolder folder_;
  ScratchFolder journals_;
};

TEST_F(Executing, ManyThreadsAndSmallTasksGiveTheSameBytes) {
  EXPECT_EQ(finish_and_check(kTight), 0);
}

TEST_F(Executing, SkipsWhatWasJournalled) {
  write_some(kTight);
  EXPECT_GT(finish_and_check(kTight), 0);
  EXPECT_GT(finish_and_check(2 * kTight), files_[0].size());
}

TEST_F(Executing, RedoesAFileThatIsCutAnotherWay) {
  write_some(kTight);
  EXPECT_EQ(finish_and_check(2 * kTight), 0);
}

TEST_F(Executing, RedoesAFileThatIsGone) {
  write_some(kTight);
  fs::remove(folder_ / "records");
  EXPECT_EQ(finish_and_check(kTight), 0);
}

TEST_F(Executing, ARunThatFlushesTrustsNoneThatDidNot) {
  write_some(kTight);
  EXPECT_EQ(finish_and_check(kTight, true), 0);
}

TEST_F(Executing, IgnoresADamagedEntry) {
  write_some(kTight);
  File::open_or_create(journals_ / "0.first.tasks").write(100, std::as_bytes(std::span("damage")));
  EXPECT_EQ(finish_and_check(kTight), 0);
}

TEST_F(Executing, ReadsATensorOnManyThreads) {
  CheckedReader reader(source_);
  for (const OutputTensor& tensor : tensors_) {
    if (tensor.is_by_product()) continue;
    const int64_t size = tensor.bytes(tensor.stored->shape);
    std::vector<std::vector<std::byte>> results;
    for (const int threads : {1, 4}) {
      Runner runner({.threads = threads});
      std::byte* out = results.emplace_back(2 * size).data();
      Peaks peaks(reader.source(), {});
      if (tensor.encodes) {
        encode_tensor(reader, tensor, std::array{out, out + size}, peaks, runner);
      } else {
        read_tensor(reader, tensor, out, runner);
      }
    }
    EXPECT_TRUE(results[0] == results[1]) << tensor.name();
  }
}

}  // namespace
}  // namespace reloom
