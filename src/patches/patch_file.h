#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/blob.h"
#include "base/buffer.h"
#include "base/file.h"
#include "patches/catalog.h"

// A patch's file: a header, the catalog, a table with an entry for each page, and the pages'
// changes. docs/patches.md defines it. Neither side holds the table in memory.
namespace reloom {

constexpr int kPatchVersion = 1;

struct PatchHeader {
  int64_t size = 0;  // Of the file.
  // The fingerprints of all pages.
  std::uint64_t before = 0;
  std::uint64_t after = 0;
  int64_t changed = 0;  // Elements.
  int64_t catalog_size = 0;
  std::uint32_t catalog_crc = 0;
  std::uint32_t table_crc = 0;
};

struct PageEntry {
  // The digests of the page.
  std::uint64_t before = 0;
  std::uint64_t after = 0;
  // Of its changes: none, a delta, or the whole page if the size is that.
  int64_t offset = 0;
  int64_t size = 0;
  std::uint32_t crc = 0;
};

// Whether the file begins as a patch of any version does.
bool is_patch_file(const fs::path& path);

// Any thread may use it.
class PatchFile {
 public:
  // Checks all but the pages' changes. The catalog is handed over, since a chain needs only one.
  PatchFile(BlobPtr blob, Catalog& catalog);

  [[nodiscard]] const std::string& name() const { return blob_->name(); }
  [[nodiscard]] const PatchHeader& header() const { return header_; }
  // A few pages from all over the model, changed ones if there are any.
  [[nodiscard]] std::span<const int64_t> telling_pages() const { return telling_; }

  [[nodiscard]] PageEntry entry(int64_t page) const;
  void apply(const PageEntry& entry, int64_t width, std::span<std::byte> page) const;

  [[noreturn]] void fail_damaged(std::string_view how) const;

 private:
  void read_header();
  void scan_table(int64_t pages);

  BlobPtr blob_;
  PatchHeader header_;
  std::vector<int64_t> telling_;
};

// The changes of consecutive pages of one series.
struct PageChanges {
  void add(std::span<const std::byte> before, std::span<const std::byte> after, int64_t width,
           Buffer& scratch);

  size_t series = 0;
  std::vector<PageEntry> entries{};  // Their offsets count from the start of `bytes`.
  std::string bytes{};
  int64_t changed = 0;
};

class PatchWriter {
 public:
  // With no file, it only works out the header. Both must outlive it.
  PatchWriter(const File* file, const Catalog& catalog);

  // All pages, in order.
  void add(const PageChanges& changes);
  PatchHeader finish();

 private:
  void write(int64_t offset, std::string_view bytes) const;

  const File* file_;
  const Catalog& catalog_;
  std::vector<int64_t> first_pages_;
  PatchHeader header_;
  int64_t next_page_ = 0;
};

}  // namespace reloom
