#include "containers/zip_reader.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/text.h"
#include "containers/bytes.h"
#include "containers/zip_format.h"

namespace reloom::zip {
namespace {

constexpr int64_t kWindow = 2 * kKiB;
constexpr int64_t kMaxDirectorySize = 64 * kMiB;

int64_t take_size(ByteReader& fields, size_t width) {
  const std::uint64_t value = fields.number(width);
  if (!std::in_range<int64_t>(value)) fail("the zip archive is damaged: it holds a negative size");
  return static_cast<int64_t>(value);
}

void take_signature(ByteReader& fields, std::uint32_t signature, std::string_view what) {
  if (fields.number(4) != signature) {
    fail("the zip archive is truncated or damaged: {} is missing", what);
  }
}

std::string_view find_zip64_field(std::string_view extra) {
  ByteReader fields(extra, "a zip extra field");
  while (fields.rest().size() >= 4) {
    const std::uint64_t id = fields.number(2);
    const std::string_view content = fields.take(fields.number(2));
    if (id == kZip64Field) return content;
  }
  return {};
}

struct Directory {
  int64_t count = 0;
  int64_t size = 0;
  int64_t start = 0;
};

// The two kinds of end record differ in the width of their fields.
Directory take_directory(ByteReader& fields, size_t count_width, size_t size_width) {
  fields.take(count_width);  // The count on this disk.
  return {take_size(fields, count_width), take_size(fields, size_width),
          take_size(fields, size_width)};
}

}  // namespace

Reader::Reader(const Blob& blob, int64_t offset, int64_t length)
    : blob_(&blob), offset_(offset), length_(length) {
  blob.check_range(offset, length);
  head_ = blob.read_string(offset, length <= 2 * kWindow ? length : kWindow);
  if (little_endian(head_.substr(0, 4)) != kLocalSignature) {
    fail("not a zip archive, as torch.save writes");
  }
  if (std::ssize(head_) < length) tail_ = blob.read_string(offset + length - kWindow, kWindow);
  read_directory();
}

std::string Reader::bytes_at(int64_t position, int64_t count) const {
  if (position < 0 || count > length_ || position > length_ - count) {
    fail("the zip archive is truncated or damaged: it points outside its {} bytes", length_);
  }
  const auto slice = [count](const std::string& window, int64_t start) {
    return window.substr(static_cast<size_t>(start), static_cast<size_t>(count));
  };
  if (position + count <= std::ssize(head_)) return slice(head_, position);
  const int64_t tail_start = length_ - std::ssize(tail_);
  if (position >= tail_start) return slice(tail_, position - tail_start);
  return blob_->read_string(offset_ + position, count);
}

void Reader::read_directory() {
  int64_t end = length_ - kEndSize;
  std::string bytes = bytes_at(end, kEndSize);
  ByteReader fields(bytes, "the zip directory");
  take_signature(fields, kEndSignature, "its end record");
  fields.take(4);  // Disk numbers.
  Directory directory = take_directory(fields, 2, 4);

  bytes = bytes_at(end - kLocatorSize, kLocatorSize);
  fields = {bytes, "the zip directory"};
  if (fields.number(4) == kLocatorSignature) {
    fields.take(4);  // Disk number.
    end = take_size(fields, 8);
    bytes = bytes_at(end, kEnd64Size);
    fields = {bytes, "the zip directory"};
    take_signature(fields, kEnd64Signature, "its ZIP64 end record");
    fields.take(20);  // Its size, versions and disk numbers.
    directory = take_directory(fields, 8, 8);
  }
  if (directory.size > kMaxDirectorySize) {
    fail("the zip directory is over the limit of {}", format_size(kMaxDirectorySize));
  }
  if (directory.start != end - directory.size || directory.count == 0) {
    fail("the zip archive is damaged: its directory is not where its end record says");
  }

  bytes = bytes_at(directory.start, directory.size);
  fields = {bytes, "the zip directory"};
  for (int64_t i = 0; i < directory.count; ++i) {
    take_signature(fields, kCentralSignature, "a directory entry");
    fields.take(4);  // Versions.
    const std::uint64_t flags = fields.number(2);
    const bool encrypted = (flags & kEncryptedFlag) != 0;
    const bool compressed = fields.number(2) != 0;
    fields.take(4);  // Time and date.
    Entry entry;
    entry.has_descriptor = (flags & kDescriptorFlag) != 0;
    entry.crc = static_cast<std::uint32_t>(fields.number(4));
    int64_t stored_size = take_size(fields, 4);
    entry.size = take_size(fields, 4);
    const std::uint64_t name_size = fields.number(2);
    const std::uint64_t extra_size = fields.number(2);
    const std::uint64_t comment_size = fields.number(2);
    fields.take(8);  // Disk number and attributes.
    entry.header = take_size(fields, 4);
    const std::string_view name = fields.take(name_size);
    ByteReader wide(find_zip64_field(fields.take(extra_size)), "a ZIP64 field");
    fields.take(comment_size);
    for (int64_t* value : {&entry.size, &stored_size, &entry.header}) {
      if (*value == kSeeZip64) *value = take_size(wide, 8);
    }
    if (encrypted || compressed || stored_size != entry.size) {
      fail("the zip member '{}' is compressed or encrypted; load it and save it with torch.save",
           name);
    }
    if (!entries_.emplace(name, entry).second) fail("the zip member '{}' appears twice", name);
  }
  if (!fields.rest().empty()) fail("the zip directory is damaged: it has uncounted entries");
  set_limits(directory.start);
}

void Reader::set_limits(int64_t directory_start) {
  std::vector<Entry*> last_first;
  last_first.reserve(entries_.size());
  for (auto& [name, entry] : entries_) last_first.push_back(&entry);
  std::ranges::sort(last_first, std::greater(), &Entry::header);
  int64_t limit = directory_start;
  for (Entry* entry : last_first) {
    if (entry->header >= limit) fail("the zip archive is damaged: its members overlap");
    entry->limit = std::exchange(limit, entry->header);
  }
}

Reader::Member Reader::locate(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail("the zip archive has no member '{}'", name);
  const Entry& entry = found->second;
  const std::string bytes = bytes_at(entry.header, kLocalSize + std::ssize(name));
  ByteReader fields(bytes, "a zip header");
  take_signature(fields, kLocalSignature, "a member's header");
  fields.take(22);  // The directory has all this, and torch leaves the sizes and CRC zero here.
  const std::uint64_t name_size = fields.number(2);
  const int64_t start = entry.header + std::ssize(bytes) + take_size(fields, 2);
  if (name_size != name.size() || fields.rest() != name || entry.size > entry.limit - start) {
    fail("the zip member '{}' is damaged: its header contradicts the directory", name);
  }
  return {offset_ + start, entry.size, entry.crc};
}

Reader::Member Reader::locate_quickly(std::string_view name) const {
  constexpr size_t kFewMembers = 16;
  constexpr int64_t kAlignment = 64;
  constexpr int64_t kMostExtra = kAlignment + 32;  // The padding's field, and ZIP64's.
  const auto found = entries_.find(name);
  if (found == entries_.end() || entries_.size() <= kFewMembers) return locate(name);
  // The content and its descriptor end where the next member starts.
  const Entry& entry = found->second;
  if (entry.size > entry.limit || entry.limit > length_) return locate(name);
  const bool wide = entry.size >= kSeeZip64 || entry.header >= kSeeZip64;
  const int64_t start = entry.limit - entry.size - (wide ? 24 : 16);
  const int64_t extra = start - entry.header - kLocalSize - std::ssize(name);
  const bool as_torch_writes =
      entry.has_descriptor && start % kAlignment == 0 && extra >= 4 && extra <= kMostExtra;
  return as_torch_writes && entry.crc != 0 ? Member{offset_ + start, entry.size, entry.crc}
                                           : locate(name);
}

std::string Reader::read(std::string_view name, int64_t max_size) const {
  const Member member = locate(name);
  if (member.size > max_size) {
    fail("the zip member '{}' is {}, over the limit of {}", name, format_size(member.size),
         format_size(max_size));
  }
  std::string content = bytes_at(member.offset - offset_, member.size);
  if (member.crc != 0 && member.crc != crc32_of(content)) {
    fail("the zip member '{}' is damaged: its CRC-32 is {:08x}, but {:08x} was recorded", name,
         crc32_of(content), member.crc);
  }
  return content;
}

}  // namespace reloom::zip
