#include "containers/zip_writer.h"

#include "containers/bytes.h"
#include "containers/zip_format.h"

namespace reloom::zip {
namespace {

constexpr int64_t kAlignment = 64;
constexpr std::uint16_t kPaddingField = 'F' | 'B' << 8;  // The one that torch uses.
constexpr std::uint16_t kZipVersion = 45;                // 4.5 brought ZIP64.
constexpr std::uint16_t kFirstDate = 1 << 5 | 1;         // 1 January 1980.

struct WrittenMember {
  std::string_view name;
  int64_t size = 0;
  std::uint32_t crc = 0;
  int64_t header = 0;
  bool streamed = false;  // Its CRC and size follow its content.

  [[nodiscard]] bool is_large() const { return size >= kSeeZip64; }
};

void put(std::string& out, int64_t value, size_t width) {
  append_little_endian(out, static_cast<std::uint64_t>(value), width);
}

std::string zip64_sizes(int64_t size) {
  std::string field;
  put(field, kZip64Field, 2);
  put(field, 16, 2);
  put(field, size, 8);
  put(field, size, 8);
  return field;
}

// Lengthens `extra` so that it and `other_bytes` add up to a multiple of the alignment.
void pad(std::string& extra, int64_t other_bytes) {
  const int64_t unpadded = other_bytes % kAlignment + std::ssize(extra) + 4;
  const int64_t size = round_up(unpadded, kAlignment) - unpadded;
  put(extra, kPaddingField, 2);
  put(extra, size, 2);
  extra.append(static_cast<size_t>(size), '\0');
}

// The fields that both kinds of header have. Returns where the CRC went.
size_t put_description(std::string& out, const WrittenMember& entry, std::string_view extra) {
  put(out, kZipVersion, 2);
  put(out, entry.streamed ? kDescriptorFlag : 0, 2);
  put(out, 0, 4);  // No compression; midnight.
  put(out, kFirstDate, 2);
  const size_t crc_position = out.size();
  put(out, entry.crc, 4);
  put(out, std::min(entry.size, kSeeZip64), 4);
  put(out, std::min(entry.size, kSeeZip64), 4);
  put(out, std::ssize(entry.name), 2);
  put(out, std::ssize(extra), 2);
  return crc_position;
}

void put_local_header(std::string& out, WrittenMember entry) {
  // A ZIP64 field here tells a streaming reader that the descriptor has wide sizes.
  std::string extra = entry.is_large() ? zip64_sizes(0) : "";
  pad(extra, entry.header + kLocalSize + std::ssize(entry.name));
  if (entry.streamed && !entry.is_large()) entry.size = 0;
  put(out, kLocalSignature, 4);
  put_description(out, entry, extra);
  out += entry.name;
  out += extra;
}

// Returns where the CRC went.
size_t put_central_header(std::string& out, const WrittenMember& entry, std::string_view extra) {
  put(out, kCentralSignature, 4);
  put(out, kZipVersion, 2);
  const size_t crc_position = put_description(out, entry, extra);
  out.append(10, '\0');  // No comment, disk number or attributes.
  put(out, entry.header, 4);
  out += entry.name;
  out += extra;
  return crc_position;
}

// Like torch, this writes the ZIP64 records whatever the size.
void put_end_records(std::string& out, int64_t count, int64_t start, int64_t size) {
  put(out, kEnd64Signature, 4);
  put(out, kEnd64Size - 12, 8);
  put(out, kZipVersion, 2);
  put(out, kZipVersion, 2);
  put(out, 0, 8);  // Disk numbers.
  for (const int64_t value : {count, count, size, start}) put(out, value, 8);

  put(out, kLocatorSignature, 4);
  put(out, 0, 4);  // Disk number.
  put(out, checked_add(start, size), 8);
  put(out, 1, 4);  // Disks.

  put(out, kEndSignature, 4);
  put(out, 0, 4);  // Disk numbers.
  put(out, count, 2);
  put(out, count, 2);
  put(out, size, 4);
  put(out, std::min(start, kSeeZip64), 4);
  put(out, 0, 2);  // No comment.
}

}  // namespace

Frame frame(std::span<const SmallMember> members, std::string_view last_name, int64_t last_size) {
  Frame result;
  auto& [head, tail, crc_positions] = result;
  std::string directory;
  for (const auto& [name, content] : members) {
    const WrittenMember entry{name, std::ssize(content), crc32_of(content), std::ssize(head)};
    put_local_header(head, entry);
    head += content;
    put_central_header(directory, entry, "");
  }
  if (std::ssize(head) >= kSeeZip64) fail("the zip member '{}' is too large", members[0].name);
  const WrittenMember last{last_name, last_size, 0, std::ssize(head), true};
  put_local_header(head, last);

  put(tail, kDescriptorSignature, 4);
  crc_positions.push_back(tail.size());
  put(tail, 0, 4);
  put(tail, last_size, last.is_large() ? 8 : 4);
  put(tail, last_size, last.is_large() ? 8 : 4);
  const int64_t start = checked_add(std::ssize(head) + std::ssize(tail), last_size);

  std::string extra = last.is_large() ? zip64_sizes(last_size) : "";
  pad(extra, checked_add(start, std::ssize(directory) + kCentralSize + std::ssize(last_name) +
                                    kEnd64Size + kLocatorSize + kEndSize));
  crc_positions.push_back(tail.size() + put_central_header(directory, last, extra));
  tail += directory;
  put_end_records(tail, std::ssize(members) + 1, start, std::ssize(directory));
  return result;
}

}  // namespace reloom::zip
