#pragma once

#include <atomic>
#include <memory>

namespace reloom {

// What the lambda `make` gave at its first use. It is never destroyed, since threads may outlive
// static objects. A function's own static is made under a lock, on which a child would hang if it
// was forked just then; here racing threads each make one, and all keep the first.
template <typename Make>
auto& made_once(Make make) {
  using Value = decltype(make());
  static constinit std::atomic<Value*> kept = nullptr;
  Value* first = kept.load(std::memory_order_acquire);
  if (first != nullptr) return *first;
  std::unique_ptr<Value> made(new Value(make()));
  return kept.compare_exchange_strong(first, made.get()) ? *made.release() : *first;
}

}  // namespace reloom
