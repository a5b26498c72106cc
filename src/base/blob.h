#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace reloom {

class Runner;

// Bytes that can be read at any offset, from any thread.
class Blob {
 public:
  Blob(std::string name, std::int64_t size) : name_(std::move(name)), size_(size) {}
  Blob(const Blob&) = delete;
  Blob& operator=(const Blob&) = delete;
  virtual ~Blob() = default;

  // For messages.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  // The bytes themselves, if they are in memory.
  [[nodiscard]] virtual const std::byte* data() const { return nullptr; }

  // For bytes that are computed from others: returns once all of those have passed their CRCs.
  virtual void settle(const Runner* /*runner*/) const {}

  // A range that does not lie inside the blob is an error.
  void check_range(std::int64_t offset, std::int64_t length) const;
  void read(std::int64_t offset, std::span<std::byte> out) const;
  [[nodiscard]] std::string read_string(std::int64_t offset, std::int64_t length) const;

 private:
  virtual void read_checked(std::int64_t offset, std::span<std::byte> out) const = 0;

  std::string name_;
  std::int64_t size_;
};

using BlobPtr = std::shared_ptr<const Blob>;

// Any number of these share a bounded set of descriptors. Reading a file that was replaced or
// changed since this call is an error, and so is a Git LFS pointer.
BlobPtr open_blob(const std::filesystem::path& path);

// `owner` keeps `bytes` alive.
BlobPtr memory_blob(std::string name, std::span<const std::byte> bytes,
                    std::shared_ptr<const void> owner);
BlobPtr string_blob(std::string name, std::string bytes);

}  // namespace reloom
