#include "containers/striped_blob.h"

#include <algorithm>
#include <utility>

#include "base/checked.h"
#include "base/error.h"

namespace reloom {

StripedBlob::StripedBlob(Stripes stripes, int64_t skip, int64_t width, int64_t size)
    : Blob(stripes->at(0).blob->name(), size),
      stripes_(std::move(stripes)),
      skip_(skip),
      width_(width) {
  if (size > checked_mul(width, std::ssize(*stripes_))) {
    fail("{} ranks of {} bytes each cannot hold {}", stripes_->size(), width, size);
  }
  for (size_t rank = 0; size > 0; ++rank, size -= width) {
    const Stripe& stripe = (*stripes_)[rank];
    const int64_t needed = checked_add(skip, std::min(width, size));
    if (needed > stripe.length) {
      fail("{} holds {} bytes of a partition, where {} are needed", stripe.blob->name(),
           stripe.length, needed);
    }
  }
}

void StripedBlob::split(int64_t offset, std::span<std::byte> out, const Visit& visit) const {
  check_range(offset, std::ssize(out));
  while (!out.empty()) {
    const Stripe& stripe = stripe_at(offset);
    const auto part = out.first(std::min(out.size(), static_cast<size_t>(left_in_stripe(offset))));
    visit(stripe, stripe.offset + skip_ + offset % width_, part);
    offset += std::ssize(part);
    out = out.subspan(part.size());
  }
}

void StripedBlob::read_checked(int64_t offset, std::span<std::byte> out) const {
  split(offset, out, [](const Stripe& stripe, int64_t from, std::span<std::byte> part) {
    stripe.blob->read(from, part);
  });
}

}  // namespace reloom
