#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "tensor/box.h"

// The form in which parcels travel from a trainer's rank to an engine's workers, as
// docs/direct.md specifies it.
namespace reloom {

// The row-major bytes of a box of a served tensor.
struct BoxBytes {
  std::uint32_t tensor = 0;
  Box box;
  std::span<std::byte> bytes;
};

struct OutgoingParcel {
  BoxBytes fresh;
  // What the receivers hold. Without it, or if that is smaller, the parcel goes whole.
  std::span<const std::byte> before;
};

struct PackedBundle {
  std::shared_ptr<std::byte> data;
  int64_t size = 0;
  // Of the parcels that have a `before`: their elements, and those of them that differ.
  int64_t compared = 0;
  int64_t changed = 0;
};

PackedBundle pack_bundle(std::span<const OutgoingParcel> parcels);

// Puts a worker's boxes of one step together from the bundles that reach it.
class Assembly {
 public:
  // The boxes are borrowed. Only if they hold their old values may parcels be changes.
  Assembly(std::span<const BoxBytes> boxes, bool hold_old_values);

  // A bundle that is damaged changes nothing. One that does not fit the boxes is an error too, but
  // may have been taken in part.
  void take(std::span<const std::byte> bundle);
  [[nodiscard]] bool complete() const { return missing_ == 0; }

 private:
  struct Slot {
    BoxBytes held;
    int64_t width = 0;
    int64_t missing = 0;  // Elements.
  };

  Slot& slot_for(std::uint32_t tensor, const Box& box);
  void place(const Slot& slot, const Box& box, bool is_delta, std::span<const std::byte> payload);

  std::map<std::uint32_t, std::vector<Slot>> slots_;
  bool hold_old_values_;
  int64_t missing_ = 0;
  Buffer scratch_;
};

}  // namespace reloom
