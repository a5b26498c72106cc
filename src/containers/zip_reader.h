#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/blob.h"
#include "base/checked.h"

namespace reloom::zip {

// An uncompressed zip archive at a range of a blob. It reads a little of each end at the start,
// which in an archive of one tensor is everything but the payload.
class Reader {
 public:
  struct Member {
    int64_t offset = 0;  // Of its content, in the blob.
    int64_t size = 0;
    std::uint32_t crc = 0;  // Zero: not recorded.
  };

  // `blob` must outlive the reader.
  Reader(const Blob& blob, int64_t offset, int64_t length);

  // In sorted order.
  [[nodiscard]] std::string_view first_name() const { return entries_.begin()->first; }
  [[nodiscard]] bool contains(std::string_view name) const { return entries_.contains(name); }
  [[nodiscard]] Member locate(std::string_view name) const;
  // The same, but where torch laid the archive out and recorded a CRC, without reading the member's
  // header. That would be a seek for each tensor of each rank.
  [[nodiscard]] Member locate_quickly(std::string_view name) const;
  // Checks the CRC, if one is recorded.
  [[nodiscard]] std::string read(std::string_view name, int64_t max_size) const;

 private:
  struct Entry {
    int64_t header = 0;
    int64_t limit = 0;  // Where the next member or the directory starts.
    int64_t size = 0;
    std::uint32_t crc = 0;
    bool has_descriptor = false;  // After its content.
  };

  // Positions count from the start of the archive.
  [[nodiscard]] std::string bytes_at(int64_t position, int64_t count) const;
  void read_directory();
  void set_limits(int64_t directory_start);

  const Blob* blob_;
  int64_t offset_;
  int64_t length_;
  std::string head_;
  std::string tail_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace reloom::zip
