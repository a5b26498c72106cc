#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace reloom {

// Uninitialised memory, aligned to 64 bytes. Large blocks lie on page boundaries and on huge pages,
// and go straight back to the system.
std::shared_ptr<std::byte> allocate(std::int64_t size);

// The same, for a result that is handed out. A block of up to a few MiB comes from the heap, which
// reuses it once it is dropped: fresh pages cost more than filling them does.
std::shared_ptr<std::byte> allocate_result(std::int64_t size);

// Memory that is reused from task to task.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&&) = default;
  Buffer& operator=(Buffer&&) = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() = default;

  // At least `size` bytes. Growing drops the contents.
  std::byte* reserve(std::int64_t size) {
    if (size > capacity_) {
      data_.reset();
      capacity_ = 0;
      data_ = allocate(size);
      capacity_ = size;
    }
    return data_.get();
  }

 private:
  std::shared_ptr<std::byte> data_;
  std::int64_t capacity_ = 0;
};

}  // namespace reloom
