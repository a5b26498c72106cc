#include "containers/torch_archive.h"

#include "base/json.h"
#include "containers/bytes.h"
#include "containers/damage.h"
#include "containers/zip_writer.h"

namespace reloom {
namespace {

// A frame around zeros that are never stored.
class HollowBlob final : public Blob {
 public:
  HollowBlob(Frame frame, int64_t payload_size)
      : Blob("hollow", std::ssize(frame.head) + payload_size + std::ssize(frame.tail)),
        frame_(std::move(frame)) {}

  [[nodiscard]] int reads() const { return reads_; }

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    ++reads_;
    const auto tail_start = static_cast<size_t>(size()) - frame_.tail.size();
    auto at = static_cast<size_t>(offset);
    for (std::byte& byte : out) {
      byte = {};
      if (at < frame_.head.size()) byte = static_cast<std::byte>(frame_.head[at]);
      if (at >= tail_start) byte = static_cast<std::byte>(frame_.tail[at - tail_start]);
      ++at;
    }
  }

  Frame frame_;
  mutable int reads_ = 0;
};

// At an odd offset.
Payload locate(const std::string& archive, DType dtype = DType::kF32, const Dims& shape = {2, 3}) {
  return locate_payload({Box::whole(shape), string_blob("x.distcp", "?" + archive), 1,
                         std::ssize(archive), Chunk::Framing::kTorchZip},
                        dtype);
}

// Shape [2, 3] and strides [1, 2], from element 2 of a storage of 8.
std::string view_pickle() {
  return "\x80\x02"
         "ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\n"
         "U\x01"
         "0U\x03"
         "cpuK\x08tQK\x02(K\x02K\x03t(K\x01K\x02t\x89}tR.";
}

std::string archive_of(const std::string& pickle, const std::string& order = "little") {
  const std::vector<zip::SmallMember> members = {{"a/data.pkl", pickle}, {"a/byteorder", order}};
  return framed(zip::frame(members, "a/data/0", 32), std::string(32, '#'));
}

TEST(TorchArchive, FramesEveryDTypeAndSize) {
  for (int type = 0; type <= static_cast<int>(DType::kI64); ++type) {
    for (const Dims& shape : {Dims{}, Dims{0, 2}, Dims{3, type + 1}, Dims{5000 + type}}) {
      const auto dtype = static_cast<DType>(type);
      const Frame frame = torch_tensor_frame(dtype, shape);
      const std::string payload(static_cast<size_t>(volume(shape) * size_of(dtype)), 'p');
      const std::string archive = framed(frame, payload);
      EXPECT_EQ(frame.head.size() % 64, 0);
      EXPECT_EQ(archive.size() % 64, 0);
      const Payload found = locate(archive, dtype, shape);
      EXPECT_EQ(found.offset, 1 + std::ssize(frame.head));
      EXPECT_EQ(found.checksum.value_or(Checksum{}).crc, crc32_of(payload));
    }
  }
}

TEST(TorchArchive, LocatesAPayloadOfAnySizeInTwoReads) {
  for (const int64_t size : {kMiB, 4 * kGiB - 100, 4 * kGiB - 1, 4 * kGiB, 9 * kGiB}) {
    const Frame frame = torch_tensor_frame(DType::kU8, {size});
    const HollowBlob blob(frame, size);
    const Payload payload = locate_torch_tensor(blob, 0, blob.size(), DType::kU8, {size});
    EXPECT_EQ(payload.offset, std::ssize(frame.head));
    EXPECT_FALSE(payload.checksum) << "a zero CRC is not recorded";
    EXPECT_EQ(blob.reads(), 2);
    EXPECT_EQ(blob.size() % 64, 0);
  }
}

TEST(TorchArchive, HonoursStridesAndStorageOffset) {
  const std::string archive = archive_of(view_pickle());
  const auto storage = static_cast<int64_t>(1 + archive.find("########"));
  const Payload payload = locate(archive);
  EXPECT_EQ(payload.offset, storage + 8);
  EXPECT_EQ(payload.strides, (Dims{1, 2}));
  EXPECT_EQ(payload.checksum.value_or(Checksum{}).offset, storage);
  EXPECT_EQ(payload.checksum.value_or(Checksum{}).length, 32);
}

TEST(TorchArchive, NamesWhatIsWrongWithTheTensor) {
  const auto refuses = [](const std::string& from, const std::string& to, const std::string& why) {
    EXPECT_THAT([&] { locate(archive_of(replaced(view_pickle(), from, to))); }, fails_with(why));
  };
  refuses("Float", "Int", "x.distcp, record at byte 1: the index says f32 [2, 3], but the record");
  refuses("K\x02K\x03", "K\x03K\x02", "holds f32 [3, 2]");
  refuses("Float", "ComplexDouble", "torch.ComplexDoubleStorage is not supported");
  refuses("QK\x02", "QK\x03", "outside its storage");
  refuses("QK\x02", "QJ\xff\xff\xff\xff", "outside its storage");
  refuses("(K\x01K", "(J\xff\xff\xff\xffK", "negative");
  refuses("(K\x01K", "(K", "do not suit");
  refuses("K\x08", "K\x09", "should have 36 bytes");
  refuses(
      "U\x01"
      "0",
      "U\x01"
      "1",
      "no member 'a/data/1'");
  refuses("\x89}", "\x89}}U\x03neg\x88s", "negated");
  refuses("\x89}", "", "incomplete");
  refuses("_tensor_v2", "_sparse_tensor", "expected a plain tensor");
}

TEST(TorchArchive, NamesWhatIsWrongWithTheZip) {
  const std::string valid = archive_of(view_pickle());
  const auto refuses = [](const std::string& archive, const std::string& why) {
    EXPECT_THAT([&] { locate(archive); }, fails_with(why));
  };
  const auto changed = [&](size_t at, char byte) {
    return std::string(valid).replace(at, 1, 1, byte);
  };
  const size_t last_entry = valid.rfind("PK\1\2");
  refuses(archive_of(view_pickle(), "big"), "byte order is 'big'");
  refuses(replaced(valid, "cpu", "gpu"), "'a/data.pkl' is damaged: its CRC-32");
  refuses(changed(last_entry + 10, 8), "'a/data/0' is compressed");
  refuses(changed(last_entry + 8, 9), "encrypted");
  refuses(changed(last_entry + 45, 1), "overlap");
  refuses(changed(28, 120), "contradicts the directory");
  refuses(changed(30, 'b'), "contradicts the directory");
  refuses(valid + "x", "end record is missing");
  refuses(view_pickle(), "not a zip archive");
  const std::vector<zip::SmallMember> twin = {{"a/b", ""}};
  refuses(framed(zip::frame(twin, "a/b", 0), ""), "appears twice");
}

Json object_in(const std::string& archive) {
  return read_torch_object(*string_blob("x.pt", archive), 0, std::ssize(archive));
}

TEST(TorchArchive, ReadsAndWritesObjects) {
  const Json common =
      object_in(fixture_bytes("megatron/gptoss_mcore015/megatron/release/common.pt"));
  EXPECT_EQ(common.at("checkpoint_version"), 3.0);
  EXPECT_EQ(object_in(torch_object_archive(common)), common);
  EXPECT_EQ(torch_object_archive(common).size() % 64, 0);
}

TEST(TorchArchive, SurvivesDamage) {
  expect_damage_is_survived(archive_of(view_pickle()), 2000,
                            [](const auto& bytes) { locate(bytes); });
  // Inside a sound archive, so that the CRC does not shield the rest.
  expect_damage_is_survived(view_pickle(), 2000,
                            [](const auto& bytes) { locate(archive_of(bytes)); });
  expect_damage_is_survived(
      fixture_bytes("megatron/gptoss_square_ep2/megatron/latest_train_state.pt"), 1000, object_in);
}

}  // namespace
}  // namespace reloom
