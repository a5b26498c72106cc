#pragma once

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <type_traits>

namespace reloom {

// Memory that is freed all at once. Large blocks go straight back to the system, which a heap of
// millions of small nodes would not.
class Arena {
 public:
  Arena();

  template <typename T>
  T* make(size_t count = 1) {
    static_assert(std::is_trivially_destructible_v<T>);
    if (count == 0) return nullptr;
    T* first = static_cast<T*>(memory_.allocate(count * sizeof(T), alignof(T)));
    std::uninitialized_value_construct_n(first, count);
    return first;
  }

 private:
  std::pmr::monotonic_buffer_resource memory_;
};

}  // namespace reloom
