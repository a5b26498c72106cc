#include "base/buffer.h"

#include <sys/mman.h>

#include <new>

#include "base/checked.h"
#include "base/text.h"

namespace reloom {
namespace {

constexpr size_t kAlignment = 64;

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t size) {
  const auto length = static_cast<size_t>(size);
  if (size < 256 * kKiB) {
    return {static_cast<std::byte*>(::operator new (length, std::align_val_t{kAlignment})),
            [](std::byte* data) { ::operator delete (data, std::align_val_t{kAlignment}); }};
  }
  void* pages = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail("cannot allocate {} of memory", format_size(size));
  // A transposition touches thousands of small pages in each step.
  ::madvise(pages, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [length](std::byte* data) { ::munmap(data, length); }};
}

std::shared_ptr<std::byte> allocate_result(int64_t size) {
  if (size >= 4 * kMiB) return allocate(size);
  // Aligned by hand, since glibc cannot reuse a freed aligned block for another of its size.
  size_t room = static_cast<size_t>(size) + kAlignment;
  const std::shared_ptr<void> block(::operator new(room),
                                    [](void* data) { ::operator delete(data); });
  void* start = block.get();
  return {block,
          static_cast<std::byte*>(std::align(kAlignment, static_cast<size_t>(size), start, room))};
}

}  // namespace reloom
