#include <atomic>
#include <random>

#include "base/blob.h"
#include "base/buffer.h"
#include "base/checked.h"
#include "base/crc32.h"
#include "base/file_writer.h"
#include "base/runner.h"
#include "base/text.h"
#include "support/testing.h"

namespace reloom {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

TEST(Text, PrintableEscapesWhatCouldDriveATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\n\xc2\x9b\xff"), "a\\x1b[2J\\x0a\\xc2\\x9b\\xff");
  EXPECT_EQ(printable("modèle 模型"), "modèle 模型");
  EXPECT_EQ(printable(printable("\x07\xe2\x80")), printable("\x07\xe2\x80"));
}

TEST(Text, ShellQuote) {
  EXPECT_EQ(shell_quote("--a=1.5"), "--a=1.5");
  EXPECT_EQ(shell_quote("[1]*2"), "'[1]*2'");
  EXPECT_EQ(shell_quote("it's"), "'it'\\''s'");
  EXPECT_EQ(shell_quote(""), "''");
}

TEST(Text, Sizes) {
  EXPECT_EQ(parse_size("5GB"), 5'000'000'000);
  EXPECT_EQ(parse_size("1.5 MiB"), 1'572'864);
  EXPECT_EQ(parse_size("512k"), 512'000);
  EXPECT_EQ(parse_size("4096"), 4096);
  for (const char* bad : {"", "GB", "-1GB", "0", "5XB", "1e30", "nan", "5 kmb", "5ib"}) {
    EXPECT_THAT([&] { parse_size(bad); }, fails_with("is not a size")) << bad;
  }
  EXPECT_EQ(format_size(13'761'264'768), "13.8 GB");
  EXPECT_EQ(format_size(999'999), "1.0 MB");
}

TEST(Crc32, JoinsAtAnySplit) {
  EXPECT_EQ(crc32(bytes_of("123456789")), 0xcbf43926);
  std::mt19937 random(1);
  std::string text(70'000, ' ');
  for (char& c : text) c = static_cast<char>(random());
  const auto all = bytes_of(text);
  for (int trial = 0; trial < 50; ++trial) {
    const size_t split = trial == 0 ? all.size() : random() % all.size();
    const auto rest = all.subspan(split);
    EXPECT_EQ(crc32_join(crc32(all.first(split)), crc32(rest), std::ssize(rest)), crc32(all));
  }
}

TEST(Blob, MoreFilesThanDescriptors) {
  const ScratchFolder folder;
  std::vector<BlobPtr> blobs;
  for (int i = 0; i < 200; ++i) {
    write_file(folder / std::to_string(i), std::to_string(i), false);
    blobs.push_back(open_blob(folder / std::to_string(i)));
  }
  for (int i = 0; const BlobPtr& blob : blobs) {
    EXPECT_EQ(blob->read_string(0, blob->size()), std::to_string(i++));
  }
  EXPECT_LT(std::distance(fs::directory_iterator("/proc/self/fd"), {}), 100);
}

TEST(Blob, AFileThatChangesIsAnError) {
  const ScratchFolder folder;
  write_file(folder / "a", "first", false);
  const BlobPtr blob = open_blob(folder / "a");
  fs::resize_file(folder / "a", 9);
  EXPECT_THAT([&] { (void)blob->read_string(0, 5); }, fails_with("changed after it was opened"));
}

TEST(File, PathsStayInside) {
  EXPECT_EQ(path_inside("a", "b/c"), fs::path("a/b/c"));
  for (const char* bad : {"../b", "/b", "b/../../c", ""}) {
    EXPECT_THAT([&] { path_inside("a", bad); }, fails_with("leads out of")) << bad;
  }
}

TEST(FileWriter, RaggedWritesInAnyOrder) {
  std::mt19937 random(2);
  constexpr int64_t kSize = 3 * kMiB + 77;
  const auto memory = allocate(kSize);
  const std::span data(memory.get(), kSize);
  for (std::byte& byte : data) byte = static_cast<std::byte>(random());
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (int64_t offset = 0; offset < kSize; offset += ranges.back().second) {
    const auto size = static_cast<int64_t>(random() % (ranges.size() % 2 == 0 ? 300'000 : 5000));
    ranges.emplace_back(offset, std::min(size + 1, kSize - offset));
  }
  std::ranges::shuffle(ranges, random);

  const ScratchFolder folder;
  FileWriter writer(folder / "out", kSize, true);
  std::vector<Leftover> leftovers;
  for (const auto& [offset, size] : ranges)
    writer.write(offset, data.subspan(offset, size), leftovers);
  writer.finish(leftovers);
  EXPECT_TRUE(std::ranges::equal(bytes_of(read_file(folder / "out", kSize)), data));
}

TEST(Runner, ThrowsTheEarliestError) {
  Runner runner({.threads = 4});
  const auto task = [](size_t index, size_t /*worker*/) {
    if (index >= 10) fail("task {}.", index);
  };
  EXPECT_THAT([&] { runner.for_each(1000, 4, task); }, fails_with("task 10."));
}

TEST(Runner, StopsWhenAsked) {
  std::atomic<size_t> started = 0;
  Runner runner({.should_stop = [&] { return started > 0; }});
  EXPECT_THROW(runner.for_each(SIZE_MAX / 2, 2, [&](size_t, size_t) { ++started; }), Cancelled);
}

}  // namespace
}  // namespace reloom
