#include "containers/arena.h"

#include <sys/mman.h>

#include "base/checked.h"
#include "base/made_once.h"
#include "base/text.h"

namespace reloom {
namespace {

constexpr size_t kFirstBlock = 8 * kKiB;
constexpr size_t kSmallestMapping = 128 * kKiB;

class Blocks final : public std::pmr::memory_resource {
  void* do_allocate(size_t size, size_t alignment) override {
    if (size < kSmallestMapping) return std::pmr::new_delete_resource()->allocate(size, alignment);
    void* block = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) {
      fail("out of memory: cannot get {} more", format_size(static_cast<int64_t>(size)));
    }
    return block;
  }

  void do_deallocate(void* block, size_t size, size_t alignment) override {
    if (size < kSmallestMapping) {
      std::pmr::new_delete_resource()->deallocate(block, size, alignment);
    } else {
      ::munmap(block, size);
    }
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

Blocks* blocks() {
  return &made_once([] { return Blocks(); });
}

}  // namespace

Arena::Arena() : memory_(kFirstBlock, blocks()) {}

}  // namespace reloom
