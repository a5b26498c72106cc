#include "base/buffer.h"

#include <sys/mman.h>

#include <new>

#include "base/checked.h"
#include "base/text.h"

namespace reloom {

std::shared_ptr<std::byte> allocate(int64_t size) {
  const auto length = static_cast<size_t>(size);
  if (size < 256 * kKiB) {
    constexpr std::align_val_t kAlignment{64};
    return {static_cast<std::byte*>(::operator new(length, kAlignment)),
            [](std::byte* data) { ::operator delete(data, kAlignment); }};
  }
  void* pages = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail("cannot allocate {} of memory", format_size(size));
  // A transposition touches thousands of small pages in each step.
  ::madvise(pages, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [length](std::byte* data) { ::munmap(data, length); }};
}

}  // namespace reloom
