#include "patches/patch_file.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "codecs/deltas.h"
#include "containers/bytes.h"
#include "containers/patch_mark.h"
#include "kernels/deltas.h"
#include "patches/digests.h"

namespace reloom {
namespace {

constexpr int64_t kHeaderSize = 60;
constexpr int64_t kEntrySize = 32;
constexpr int64_t kLargestCatalog = 256 * kMiB;
constexpr int64_t kTellingPages = 8;

int64_t entry_offset(const PatchHeader& header, int64_t page) {
  return checked_add(kHeaderSize + header.catalog_size, checked_mul(page, kEntrySize));
}

PageEntry take_entry(ByteReader& reader) {
  PageEntry entry;
  entry.before = reader.number(8);
  entry.after = reader.number(8);
  entry.offset = static_cast<int64_t>(reader.number(8));
  entry.size = static_cast<int64_t>(reader.number(4));
  entry.crc = static_cast<std::uint32_t>(reader.number(4));
  return entry;
}

int64_t count_differences(std::span<const std::byte> before, std::span<const std::byte> after,
                          int64_t width) {
  std::array<std::uint16_t, kMostCompared + kSpareOffsets> offsets{};
  size_t count = 0;
  for (size_t at = 0; at < after.size(); at += kMostCompared) {
    count += find_differences(&before[at], &after[at], std::min(kMostCompared, after.size() - at),
                              static_cast<size_t>(width), offsets.data());
  }
  return static_cast<int64_t>(count);
}

}  // namespace

bool is_patch_file(const fs::path& path) {
  return is_file(path) && begins_as_patch(*open_blob(path));
}

PatchFile::PatchFile(BlobPtr blob, Catalog& catalog) : blob_(std::move(blob)) {
  read_header();
  const std::string bytes = blob_->read_string(kHeaderSize, header_.catalog_size);
  if (crc32_of(bytes) != header_.catalog_crc) fail_damaged("its catalog fails its checksum");
  catalog = in_context(name(), [&] { return Catalog::parse(bytes); });
  scan_table(catalog.first_pages().back());
}

void PatchFile::read_header() {
  if (!begins_as_patch(*blob_)) fail("{} is no patch in Reloom's own form", name());
  const std::string bytes = blob_->read_string(0, kHeaderSize);
  ByteReader reader(std::string_view{bytes}.substr(kPatchMagic.size()), name());
  if (const std::uint64_t version = reader.number(4); version != kPatchVersion) {
    fail("{} is a patch of version {}, and this Reloom reads version {}; upgrade it", name(),
         version, kPatchVersion);
  }
  header_.catalog_size = static_cast<int64_t>(reader.number(4));
  header_.size = static_cast<int64_t>(reader.number(8));
  header_.before = reader.number(8);
  header_.after = reader.number(8);
  header_.changed = static_cast<int64_t>(reader.number(8));
  header_.catalog_crc = static_cast<std::uint32_t>(reader.number(4));
  header_.table_crc = static_cast<std::uint32_t>(reader.number(4));
  if (reader.number(4) != crc32_of(std::string_view{bytes}.substr(0, kHeaderSize - 4))) {
    fail_damaged("its header fails its checksum");
  }
  if (header_.size != blob_->size()) {
    fail_damaged(fmt::format("it has {} bytes, and should have {}", blob_->size(), header_.size));
  }
  if (header_.catalog_size > kLargestCatalog) {
    fail("the catalog of {} is over the limit of 256 MiB", name());
  }
}

void PatchFile::scan_table(int64_t pages) {
  constexpr int64_t kAtOnce = 16 * kKiB;
  const int64_t end = entry_offset(header_, pages);
  blob_->check_range(0, end);
  std::uint32_t crc = 0;
  int64_t next = end;
  bool in_order = true;
  for (int64_t page = 0; page < pages;) {
    const int64_t size = std::min(kAtOnce, pages - page) * kEntrySize;
    const std::string bytes = blob_->read_string(entry_offset(header_, page), size);
    crc = crc32_join(crc, crc32_of(bytes), size);
    for (ByteReader reader(bytes, name()); !reader.rest().empty(); ++page) {
      const PageEntry found = take_entry(reader);
      in_order &= found.offset == next;
      next = checked_add(next, found.size);
      const bool due = page * kTellingPages >= std::ssize(telling_) * pages;
      if (found.size != 0 && due) telling_.push_back(page);
    }
  }
  if (crc != header_.table_crc) fail_damaged("its table fails its checksum");
  if (!in_order || next != header_.size) fail_damaged("its table does not match its size");
  if (telling_.empty() && pages > 0) telling_ = {0, pages - 1};
}

PageEntry PatchFile::entry(int64_t page) const {
  const std::string bytes = blob_->read_string(entry_offset(header_, page), kEntrySize);
  ByteReader reader(bytes, name());
  return take_entry(reader);
}

void PatchFile::apply(const PageEntry& entry, int64_t width, std::span<std::byte> page) const {
  if (entry.size == 0) return;
  if (entry.size > std::ssize(page)) fail_damaged("a page's changes are larger than the page");
  const bool whole = entry.size == std::ssize(page);
  std::vector<std::byte> delta(whole ? 0 : static_cast<size_t>(entry.size));
  const std::span<std::byte> changes = whole ? page : delta;
  blob_->read(entry.offset, changes);
  if (crc32(changes) != entry.crc) fail_damaged("a page's changes fail their checksum");
  if (!whole) in_context(name(), [&] { apply_delta(changes, width, page); });
}

void PatchFile::fail_damaged(std::string_view how) const {
  fail("the patch {} is damaged: {}. Copy it again", name(), how);
}

void PageChanges::add(std::span<const std::byte> before, std::span<const std::byte> after,
                      int64_t width, Buffer& scratch) {
  const std::span<std::byte> room(scratch.reserve(std::ssize(after)), after.size());
  const std::optional<FoundDelta> delta = find_delta(before, after, width, room);
  const int64_t count = delta ? delta->changed : count_differences(before, after, width);
  PageEntry entry{.before = digest_page(before), .offset = std::ssize(bytes)};
  entry.after = count == 0 ? entry.before : digest_page(after);
  if (count != 0) {
    const std::span<const std::byte> stored =
        delta ? room.first(static_cast<size_t>(delta->size)) : after;
    entry.size = std::ssize(stored);
    entry.crc = crc32(stored);
    bytes.append(reinterpret_cast<const char*>(stored.data()), stored.size());
  }
  entries.push_back(entry);
  changed += count;
}

PatchWriter::PatchWriter(const File* file, const Catalog& catalog)
    : file_(file), catalog_(catalog), first_pages_(catalog.first_pages()) {
  const std::string bytes = catalog.bytes();
  if (std::ssize(bytes) > kLargestCatalog) {
    fail("the names of the model's tensors are over a patch's limit of 256 MiB");
  }
  header_.catalog_size = std::ssize(bytes);
  header_.catalog_crc = crc32_of(bytes);
  header_.size = entry_offset(header_, first_pages_.back());
  write(kHeaderSize, bytes);
}

void PatchWriter::add(const PageChanges& changes) {
  std::uint64_t index = (std::uint64_t{crc32_of(catalog_.series[changes.series].record())} << 32) +
                        static_cast<std::uint64_t>(next_page_ - first_pages_[changes.series]);
  std::string table;
  for (const PageEntry& entry : changes.entries) {
    append_little_endian(table, entry.before, 8);
    append_little_endian(table, entry.after, 8);
    append_little_endian(table, header_.size + entry.offset, 8);
    append_little_endian(table, entry.size, 4);
    append_little_endian(table, entry.crc, 4);
    header_.before += hash_at(index, entry.before);
    header_.after += hash_at(index++, entry.after);
  }
  write(entry_offset(header_, next_page_), table);
  write(header_.size, changes.bytes);
  header_.table_crc = crc32_join(header_.table_crc, crc32_of(table), std::ssize(table));
  header_.size += std::ssize(changes.bytes);
  header_.changed += changes.changed;
  next_page_ += std::ssize(changes.entries);
}

PatchHeader PatchWriter::finish() {
  std::string bytes(kPatchMagic);
  append_little_endian(bytes, kPatchVersion, 4);
  append_little_endian(bytes, header_.catalog_size, 4);
  append_little_endian(bytes, header_.size, 8);
  append_little_endian(bytes, header_.before, 8);
  append_little_endian(bytes, header_.after, 8);
  append_little_endian(bytes, header_.changed, 8);
  append_little_endian(bytes, header_.catalog_crc, 4);
  append_little_endian(bytes, header_.table_crc, 4);
  append_little_endian(bytes, crc32_of(bytes), 4);
  write(0, bytes);
  return header_;
}

void PatchWriter::write(int64_t offset, std::string_view bytes) const {
  if (file_ != nullptr) file_->write(offset, std::as_bytes(std::span(bytes)));
}

}  // namespace reloom
