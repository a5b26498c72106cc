#include "containers/safetensors.h"

#include "base/json.h"
#include "containers/bytes.h"
#include "containers/damage.h"

namespace reloom {
namespace {

std::string file_of(const std::string& header, size_t data_size) {
  std::string bytes;
  append_little_endian(bytes, header.size(), 8);
  return bytes + header + std::string(data_size, 'x');
}

SafetensorsFile parse(const std::string& bytes) {
  return read_safetensors(string_blob("x.safetensors", bytes));
}

constexpr const char* kTwoTensors = R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                                    R"("b":{"dtype":"U8","shape":[2,2],"data_offsets":[8,12]}})";

TEST(Safetensors, ReadsShardsThatTheRealWriterMade) {
  const Container all =
      read_sharded_safetensors(fixture("hf/gpt-oss-mxfp4/model.safetensors.index.json"));
  EXPECT_EQ(all.at("model.layers.0.mlp.experts.down_proj_blocks").dtype, DType::kU8);
  EXPECT_EQ(all.at("model.layers.0.mlp.experts.down_proj_blocks").shape.back(), 16);
  EXPECT_EQ(all.at("lm_head.weight").dtype, DType::kBF16);
}

TEST(Safetensors, NamesTheBrokenRule) {
  const auto refuses = [](const std::string& from, const std::string& to, const std::string& why) {
    EXPECT_THAT([&] { parse(file_of(replaced(kTwoTensors, from, to), 12)); }, fails_with(why));
  };
  refuses("[8,12]", "[7,11]", "x.safetensors: the data of 'b' overlaps that of 'a'");
  refuses("[8,12]", "[9,13]", "gap of 1 bytes before the data of 'b'");
  refuses("[8,12]", "[12,8]", "b: its data_offsets [12, 8] are not a range");
  refuses("[8,12]", "[8]", "not a range");
  refuses("[8,12]", "[9223372036854775803,9223372036854775807]", "too large");
  refuses("[2,2]", "[2,3]", "needs 6 bytes");
  refuses("[2,2]", "[-2,-2]", "negative");
  refuses("[2,2]", "[4294967296,4294967296]", "too large");
  refuses("[2,2]", "4", "should be a list");
  refuses("[2,2]", "[1,1,1,1,1,2,-2,-1]", "negative");
  refuses("U8", "F6_E2M3", "b: its rows of 2 values do not end on a byte");
  refuses("U8", "Q4", "b: the dtype 'Q4'");
  refuses("\"b\"", "\"a\"", "appears twice");
  refuses("\"b\"", "\"__metadata__\"", "should be a string");
  EXPECT_THAT([] { parse(file_of(kTwoTensors, 11)); }, fails_with("truncated"));
  EXPECT_THAT([] { parse(file_of(kTwoTensors, 13)); }, fails_with("too long"));
  EXPECT_THAT([] { parse(file_of("[]", 0)); }, fails_with("not a JSON object"));
  EXPECT_THAT([] { parse("<html>Not found</html>"); }, fails_with("over the limit"));
}

TEST(Safetensors, IndexAndShardsMustAgree) {
  const ScratchFolder folder;
  write_file(folder / "one", file_of(kTwoTensors, 12), false);
  write_file(folder / "lfs", "version https://git-lfs.github.com/spec/v1\n", false);
  const auto read = [&](const std::string& table) {
    replace_file(folder / "index", R"({"weight_map":)" + table + "}");
    return read_sharded_safetensors(folder / "index");
  };
  EXPECT_EQ(read(R"({"a":"one","b":"./one"})").size(), 2);
  for (const auto& broken : std::map<std::string, std::string>{
           {R"({"a":"one"})", "one holds the tensor 'b'"},
           {R"({"a":"one","b":"one","c":"one"})", "one lacks the tensor 'c'"},
           {R"({"a":"one","b":"one","c":"two"})", "two is missing"},
           {R"({"a":"../one"})", "leads out of"},
           {R"({"a":"lfs"})", "Git LFS"},
           {R"({"a":1})", "should be a string"},
           {"{}", "lists no tensors"}}) {
    EXPECT_THAT([&] { read(broken.first); }, fails_with(broken.second));
  }
  const std::vector twice = {folder / "one", folder / "one"};
  EXPECT_THAT([&] { read_safetensors_files(twice); }, fails_with("'a' is in both"));
}

TEST(Safetensors, WritesTensorsInTheOrderGiven) {
  const std::vector<SafetensorsShard> shards = {
      {"f", {{"z\"", DType::kBF16, {2, 3}}, {"none", DType::kU8, {0}}, {"a", DType::kF32, {}}}}};
  const std::string header = safetensors_header(shards[0].entries);
  EXPECT_EQ(header.size(), 4096);
  const SafetensorsFile file = parse(header + std::string(16, 'x'));
  EXPECT_THAT(file.metadata, testing::ElementsAre(testing::Pair("format", "pt")));
  EXPECT_EQ(file.tensors.at("z\"").chunks[0].offset, 4096);
  EXPECT_EQ(file.tensors.at("a").chunks[0].offset, 4108);
  EXPECT_EQ(parse_json(safetensors_index(shards)), parse_json(R"({"metadata":{"total_size":16},
                           "weight_map":{"z\"":"f","none":"f","a":"f"}})"));
}

TEST(Safetensors, RefusesNamesThatItCannotWrite) {
  for (const char* name : {"a", "\xff", "__metadata__"}) {
    const std::vector<SafetensorsShard> shards = {
        {"f", {{"a", DType::kU8, {1}}, {name, DType::kU8, {1}}}}};
    EXPECT_THROW(safetensors_header(shards[0].entries), Error);
    EXPECT_THROW(safetensors_index(shards), Error);
  }
}

TEST(Safetensors, SurvivesDamage) {
  expect_damage_is_survived(file_of(kTwoTensors, 12), 1000, parse);
}

TEST(Container, UnframedStridesMustStayInsideTheChunk) {
  Chunk chunk{Box::whole({2, 3}), string_blob("memory", std::string(13, 'x')), 1, 12};
  EXPECT_EQ(locate_payload(chunk, DType::kF16).strides, (Dims{3, 1}));
  chunk.strides = {1, 2};
  EXPECT_EQ(locate_payload(chunk, DType::kF16).strides, (Dims{1, 2}));
  for (const Dims& strides : {Dims{4, 1}, Dims{-1, 1}, Dims{1}}) {
    chunk.strides = strides;
    EXPECT_THROW(locate_payload(chunk, DType::kF16), Error);
  }
}

}  // namespace
}  // namespace reloom
