#include "containers/dcp.h"

#include "base/json.h"
#include "containers/bytes.h"
#include "containers/damage.h"
#include "containers/safetensors.h"
#include "containers/torch_archive.h"

namespace reloom {
namespace {

using namespace std::string_literals;

DcpCheckpoint read_all(const fs::path& folder) {
  return read_dcp(folder, [](std::string_view) { return true; });
}

Json object_at(const DcpObject& object) {
  return read_torch_object(*object.blob, object.offset, object.length);
}

TEST(Dcp, ReadsEveryRecordThatMegatronWrote) {
  int checkpoints = 0;
  for (const auto& file : fs::recursive_directory_iterator(fixture("megatron"))) {
    if (file.path().filename() != ".metadata") continue;
    SCOPED_TRACE(file.path());
    ++checkpoints;
    const DcpCheckpoint checkpoint = read_all(file.path().parent_path());
    for (const auto& [key, tensor] : checkpoint.tensors) {
      int64_t covered = 0;
      for (const Chunk& chunk : tensor.chunks) {
        const Checksum sum = locate_payload(chunk, tensor.dtype).checksum.value_or(Checksum{});
        EXPECT_GT(sum.length, 0) << key;
        EXPECT_EQ(crc32_of(chunk.blob->read_string(sum.offset, sum.length)), sum.crc) << key;
        covered += volume(chunk.box.shape);
      }
      EXPECT_EQ(covered, volume(tensor.shape)) << key;
    }
    for (const auto& [key, object] : checkpoint.objects) {
      const Json value = object_at(object);
      EXPECT_TRUE(value.is_array() && value.size() == 1) << key;
    }
  }
  EXPECT_GE(checkpoints, 8);
}

TEST(Dcp, ChunksHoldTheRowsOfTheHuggingFaceTwin) {
  const fs::path root = fixture("megatron/gptoss_h2i_tp2");
  const DcpCheckpoint checkpoint = read_all(root / "megatron/iter_0000007");
  const Chunk whole = read_safetensors(open_blob(root / "hf/model.safetensors"))
                          .tensors.at("model.embed_tokens.weight")
                          .chunks[0];
  const auto& chunks = checkpoint.tensors.at("embedding.word_embeddings.weight").chunks;
  ASSERT_EQ(chunks.size(), 2);
  for (const Chunk& chunk : chunks) {
    const int64_t row = 2 * chunk.box.shape[1];
    const int64_t size = row * chunk.box.shape[0];
    EXPECT_EQ(chunk.blob->read_string(locate_payload(chunk, DType::kBF16).offset, size),
              whole.blob->read_string(whole.offset + row * chunk.box.origin[0], size));
  }
  const Json args = object_at(checkpoint.objects.at("common_state/shard_0_1")).at(0).at("args");
  EXPECT_EQ(args.at("__class__"), "argparse.Namespace");
  EXPECT_EQ(args.at("tensor_model_parallel_size"), 2);
  EXPECT_EQ(args.at("params_dtype").at("__global__"), "torch.bfloat16");
}

class SmallDcp : public testing::Test {
 protected:
  SmallDcp() { write_file(folder / "data", std::string(30, 'x'), false); }

  DcpCheckpoint read(const std::string& metadata) {
    replace_file(folder / ".metadata", metadata);
    return read_dcp(folder.path(), [](std::string_view key) { return key != "optimizer"; });
  }
  void refuses(const std::string& metadata, const std::string& why) {
    EXPECT_THAT([&] { read(metadata); }, fails_with(why));
  }
  void refuses(const std::string& why) { refuses(dcp_metadata(index), why); }

  ScratchFolder folder;
  DcpIndex index{.files = {"data", "absent"},
                 .tensors = {{"w",
                              DType::kF16,
                              {4, 3},
                              {{{{2, 0}, {2, 3}}, {0, 10, 10}}, {{{0, 0}, {2, 3}}, {0, 0, 10}}}},
                             {"optimizer", DType::kF32, {1}, {{{{0}, {1}}, {1, 0, 10}}}}},
                 .objects = {{"a", {0, 20, 10}}, {"b", {0, 20, 10}}}};
};

TEST_F(SmallDcp, JoinsChunksToRecordsAndOpensOnlyWantedFiles) {
  const DcpCheckpoint checkpoint = read(dcp_metadata(index));
  EXPECT_THAT(checkpoint.unwanted, testing::ElementsAre("optimizer"));
  const ContainerTensor& tensor = checkpoint.tensors.at("w");
  EXPECT_EQ(tensor.dtype, DType::kF16);
  ASSERT_EQ(tensor.chunks.size(), 2);
  EXPECT_EQ(tensor.chunks[0].box, (Box{{2, 0}, {2, 3}}));
  EXPECT_EQ(tensor.chunks[0].offset, 10);
  EXPECT_EQ(checkpoint.objects.at("b").offset, 20);
}

TEST_F(SmallDcp, RefusesDamagedDataFiles) {
  replace_file(folder / "data", std::string(29, 'x'));
  refuses("data is truncated: it has 29 bytes, but its last record, of 'a', ends at 30");
  replace_file(folder / "data", std::string(31, 'x'));
  refuses("data is too long");
  replace_file(folder / "data", "version https://git-lfs.github.com/spec/v1\n");
  refuses("Git LFS");
  fs::remove(folder / "data");
  refuses("w: cannot open");
  index.files[0] = "../data";
  refuses("leads out of");
}

TEST_F(SmallDcp, RefusesAnIndexThatContradictsItself) {
  const std::string valid = dcp_metadata(index);
  const std::string origin = "(K\x02K\x00t"s;
  refuses(std::string(valid).replace(valid.rfind(origin), 3, "(K\x01"),
          "w: the chunk at [2, 0] has no record");
  refuses(std::string(valid).replace(valid.find(origin), 3, "(K\x00"s), "w: it has two chunks");
  refuses(replaced(valid, origin, "(K\x00K\x00t"s), "w: it has two records");
  refuses(replaced(valid, origin, "(K\x03K\x00t"s), "lies outside the tensor's shape [4, 3]");
  refuses(replaced(valid, "float16", "complex32"), "w: the element type torch.complex32");
  refuses(replaced(valid, "K\x0aub", "K\x0aU\x15transform_descriptors]U\x04zstdaub"),
          "w: its record in data is compressed");
  refuses("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  index.objects[0].place.offset = -1;
  refuses("a: a record has a negative offset");
  index.objects[0].key = "w";
  refuses("the key 'w' appears twice");
}

TEST_F(SmallDcp, SurvivesDamage) {
  expect_damage_is_survived(dcp_metadata(index), 1000, [&](const auto& bytes) { read(bytes); });
}

TEST_F(SmallDcp, SurvivesDamageToARealIndex) {
  const std::string source = "megatron/gptoss_mcore015/megatron/release";
  for (const auto& file : fs::directory_iterator(fixture(source))) {
    fs::create_symlink(file.path(), folder.path() / file.path().filename());
  }
  expect_damage_is_survived(fixture_bytes(source + "/.metadata"), 300,
                            [&](const auto& bytes) { read(bytes); });
}

}  // namespace
}  // namespace reloom
