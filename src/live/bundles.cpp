#include "live/bundles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <optional>
#include <utility>

#include "base/crc32.h"
#include "base/error.h"
#include "codecs/deltas.h"
#include "live/delivery_boxes.h"

namespace reloom {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 8> kMagic{'R', 'E', 'L', 'O', 'O', 'M', 'B', 'N'};
constexpr std::uint32_t kVersion = 1;

struct BundleHead {
  std::array<char, 8> magic{};
  std::uint32_t version = 0;
  std::uint32_t parcels = 0;
};

// The origin, the shape and the payload follow.
struct ParcelHead {
  std::uint32_t tensor = 0;
  std::uint16_t rank = 0;
  std::uint8_t width = 0;
  std::uint8_t is_delta = 0;
  std::uint64_t payload = 0;
};

static_assert(sizeof(BundleHead) == 16 && sizeof(ParcelHead) == 16);

template <typename T>
std::byte* put(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
  return to + sizeof(T);
}

std::span<const std::byte> cut(std::span<const std::byte>& rest, std::uint64_t size) {
  if (size > rest.size()) fail("a bundle is cut short");
  return std::exchange(rest, rest.subspan(size)).first(size);
}

template <typename T>
T get(std::span<const std::byte>& rest) {
  std::array<std::byte, sizeof(T)> bytes{};
  std::ranges::copy(cut(rest, sizeof(T)), bytes.begin());
  return std::bit_cast<T>(bytes);
}

Dims get_dims(std::span<const std::byte>& rest, size_t rank) {
  Dims dims;
  while (dims.size() < rank) dims.push_back(get<int64_t>(rest));
  return dims;
}

int64_t width_of(const BoxBytes& part) {
  const int64_t count = volume(part.box.shape);
  const int64_t width = count == 0 ? 0 : std::ssize(part.bytes) / count;
  if (part.box.origin.size() != part.box.shape.size() || width * count != std::ssize(part.bytes) ||
      !std::has_single_bit(static_cast<std::uint64_t>(width)) || width > 8) {
    fail("{} bytes are not a box of {}", part.bytes.size(), to_string(part.box.shape));
  }
  return width;
}

int64_t count_changes(std::span<const std::byte> before, std::span<const std::byte> after,
                      int64_t width) {
  const auto count = [&]<typename T>(T /*element*/) {
    int64_t changed = 0;
    for (size_t at = 0; at < after.size(); at += sizeof(T)) {
      T old_bits = 0;
      T new_bits = 0;
      std::memcpy(&old_bits, &before[at], sizeof(T));
      std::memcpy(&new_bits, &after[at], sizeof(T));
      changed += old_bits != new_bits ? 1 : 0;
    }
    return changed;
  };
  if (width <= 2) return width == 1 ? count(std::uint8_t{}) : count(std::uint16_t{});
  return width == 4 ? count(std::uint32_t{}) : count(std::uint64_t{});
}

std::byte* put_parcel(std::byte* to, const OutgoingParcel& parcel, PackedBundle& bundle) {
  const auto& [tensor, box, bytes] = parcel.fresh;
  const int64_t width = width_of(parcel.fresh);
  std::byte* payload = to + sizeof(ParcelHead);
  for (const int64_t start : box.origin) payload = put(payload, start);
  for (const int64_t size : box.shape) payload = put(payload, size);

  std::optional<FoundDelta> delta;
  if (!parcel.before.empty()) {
    if (parcel.before.size() != bytes.size()) fail("a parcel's snapshot has another size");
    delta = find_delta(parcel.before, bytes, width, {payload, bytes.size()});
    bundle.compared += volume(box.shape);
    bundle.changed += delta ? delta->changed : count_changes(parcel.before, bytes, width);
  }
  if (!delta) std::memcpy(payload, bytes.data(), bytes.size());
  const size_t size = delta ? static_cast<size_t>(delta->size) : bytes.size();
  put(to, ParcelHead{.tensor = tensor,
                     .rank = static_cast<std::uint16_t>(box.shape.size()),
                     .width = static_cast<std::uint8_t>(width),
                     .is_delta = static_cast<std::uint8_t>(delta.has_value()),
                     .payload = size});
  return payload + size;
}

bool lies_within(const Box& inner, const Box& outer) {
  // In this order, so that a stranger's origin cannot overflow.
  return std::ranges::equal(inner.origin, outer.origin, std::greater_equal()) &&
         relative_to(inner, outer).lies_in(outer.shape);
}

}  // namespace

PackedBundle pack_bundle(std::span<const OutgoingParcel> parcels) {
  size_t most = sizeof(BundleHead) + sizeof(std::uint32_t);
  for (const auto& [fresh, before] : parcels) {
    most += sizeof(ParcelHead) + 2 * sizeof(int64_t) * fresh.box.shape.size() + fresh.bytes.size();
  }
  PackedBundle bundle{.data = allocate_result(static_cast<int64_t>(most))};
  std::byte* const first = bundle.data.get();
  std::byte* to = put(first, BundleHead{.magic = kMagic,
                                        .version = kVersion,
                                        .parcels = static_cast<std::uint32_t>(parcels.size())});
  for (const OutgoingParcel& parcel : parcels) to = put_parcel(to, parcel, bundle);
  bundle.size = put(to, crc32({first, to})) - first;
  return bundle;
}

Assembly::Assembly(std::span<const BoxBytes> boxes, bool hold_old_values)
    : hold_old_values_(hold_old_values) {
  for (const BoxBytes& held : boxes) {
    if (std::ranges::any_of(held.box.origin, [](int64_t start) { return start < 0; })) {
      fail("a box cannot start at {}", to_string(held.box.origin));
    }
    const int64_t count = volume(held.box.shape);
    slots_[held.tensor].push_back({.held = held, .width = width_of(held), .missing = count});
    missing_ += count;
  }
}

void Assembly::take(std::span<const std::byte> bundle) {
  std::span<const std::byte> rest = bundle;
  const auto head = get<BundleHead>(rest);
  if (head.magic != kMagic) fail("a message is not a bundle");
  if (head.version != kVersion) {
    fail("a bundle has version {}, and this Reloom reads version {}", head.version, kVersion);
  }
  std::span<const std::byte> body = cut(rest, rest.size() - sizeof(std::uint32_t));
  if (get<std::uint32_t>(rest) != crc32(bundle.first(bundle.size() - sizeof(std::uint32_t)))) {
    fail("a bundle was damaged on its way: its checksum is wrong");
  }
  for (std::uint32_t number = 0; number < head.parcels; ++number) {
    const auto parcel = get<ParcelHead>(body);
    Box box;
    box.origin = get_dims(body, parcel.rank);
    box.shape = get_dims(body, parcel.rank);
    const std::span<const std::byte> payload = cut(body, parcel.payload);
    Slot& slot = slot_for(parcel.tensor, box);
    const int64_t count = volume(box.shape);
    if (count == 0 || parcel.width != slot.width || parcel.is_delta > 1 ||
        (parcel.is_delta == 0 && std::ssize(payload) != count * slot.width)) {
      fail("a parcel of tensor {} has the wrong size or form", parcel.tensor);
    }
    if (count > slot.missing) fail("some values of tensor {} came twice", parcel.tensor);
    if (parcel.is_delta != 0 && !hold_old_values_) {
      fail("changes to tensor {} came where whole values were due", parcel.tensor);
    }
    place(slot, box, parcel.is_delta != 0, payload);
    slot.missing -= count;
    missing_ -= count;
  }
  if (!body.empty()) fail("a bundle goes on after its last parcel");
}

Assembly::Slot& Assembly::slot_for(std::uint32_t tensor, const Box& box) {
  if (const auto found = slots_.find(tensor); found != slots_.end()) {
    for (Slot& slot : found->second) {
      if (lies_within(box, slot.held.box)) return slot;
    }
  }
  fail("a parcel of {} at {} of tensor {} is not due in this step", to_string(box.shape),
       to_string(box.origin), tensor);
}

void Assembly::place(const Slot& slot, const Box& box, bool is_delta,
                     std::span<const std::byte> payload) {
  const auto each_run = [&](const auto& action) {
    for_each_run(relative_to(box, slot.held.box), slot.held.box.shape,
                 [&](int64_t held, int64_t own, int64_t length) {
                   action(slot.held.bytes.subspan(static_cast<size_t>(held * slot.width),
                                                  static_cast<size_t>(length * slot.width)),
                          static_cast<size_t>(own * slot.width));
                 });
  };
  if (is_delta) {
    const auto size = static_cast<size_t>(volume(box.shape) * slot.width);
    std::span<std::byte> values;
    bool in_place = false;
    each_run([&](std::span<std::byte> run, size_t offset) {
      in_place = run.size() == size;
      if (offset == 0) {
        values = in_place ? run : std::span(scratch_.reserve(static_cast<int64_t>(size)), size);
      }
      if (!in_place) std::memcpy(&values[offset], run.data(), run.size());
    });
    if (apply_delta(payload, slot.width, values) == 0 || in_place) return;
    payload = values;
  }
  each_run([&](std::span<std::byte> run, size_t offset) {
    std::memcpy(run.data(), &payload[offset], run.size());
  });
}

}  // namespace reloom
