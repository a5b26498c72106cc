#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/blob.h"
#include "containers/container.h"

namespace reloom {

// One rank's run of bytes, and the record that it lies in.
struct Stripe {
  BlobPtr blob;
  int64_t offset = 0;
  int64_t length = 0;
  std::optional<Checksum> checksum{};
};

// Bytes that ranks hold in turn: `width` from each stripe, after its first `skip`, up to `size` in
// all. Many share one list of stripes, so a tensor costs as little from a thousand ranks as from
// one. Reading it directly checks no CRC; a CheckedReader does.
class StripedBlob final : public Blob {
 public:
  using Stripes = std::shared_ptr<const std::vector<Stripe>>;
  // The offset is in the stripe's blob.
  using Visit = std::function<void(const Stripe&, int64_t offset, std::span<std::byte> part)>;

  // There must be a stripe. Throws if one is too short.
  StripedBlob(Stripes stripes, int64_t skip, int64_t width, int64_t size);

  // Both for an offset inside this blob.
  [[nodiscard]] const Stripe& stripe_at(int64_t offset) const {
    return (*stripes_)[static_cast<size_t>(offset / width_)];
  }
  [[nodiscard]] int64_t left_in_stripe(int64_t offset) const { return width_ - offset % width_; }

  // Cuts a read at the stripes' ends.
  void split(int64_t offset, std::span<std::byte> out, const Visit& visit) const;

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override;

  Stripes stripes_;
  int64_t skip_;
  int64_t width_;
};

}  // namespace reloom
