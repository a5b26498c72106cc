#include "patches/patched_pages.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <mutex>
#include <utility>

#include "patches/digests.h"

namespace reloom {
namespace {

// A transposed base takes a read for each column, however few rows are wanted.
constexpr int64_t kStridedSpanBytes = 2 * kMiB;

class Counted {
 public:
  Counted(std::atomic<size_t>& count, std::atomic<size_t>& most) : count_(count) {
    if (const size_t now = ++count; now > most) most = now;
  }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::atomic<size_t>& count_;
};

}  // namespace

PatchedPages::PatchedPages(const Checkpoint& base, Catalog catalog, std::vector<PatchFile> patches)
    : base_(base),
      catalog_(std::move(catalog)),
      patches_(std::move(patches)),
      first_pages_(catalog_.first_pages()),
      held_(base_.find(catalog_, "the patch " + patches_.front().name())) {
  check_order();
  probe();
}

void PatchedPages::check_order() const {
  for (auto patch = std::next(patches_.begin()); patch != patches_.end(); ++patch) {
    const PatchFile& last = *std::prev(patch);
    const PatchHeader& header = patch->header();
    if (header.before == last.header().after) continue;
    std::string cause = "A patch between them is missing, or they are of different runs";
    for (auto other = patches_.begin(); other != patches_.end(); ++other) {
      const PatchHeader& theirs = other->header();
      if (other < patch && theirs.before == header.before) {
        cause = theirs.after == header.after
                    ? "It is given twice"
                    : fmt::format("It was made from the same weights as {}; give one of them",
                                  other->name());
        break;
      }
      if (other < patch ? theirs.before == header.after : theirs.after == header.before) {
        cause = "They are in the wrong order; give the oldest first";
      }
    }
    fail("the patch {} is for the weights {:016x}, but {} before it leaves {:016x}. {}",
         patch->name(), header.before, last.name(), last.header().after, cause);
  }
}

void PatchedPages::probe() {
  Buffer buffer;
  for (const int64_t page : patches_.front().telling_pages()) {
    const auto series = static_cast<size_t>(std::ranges::upper_bound(first_pages_, page) -
                                            first_pages_.begin() - 1);
    const Range bytes = catalog_.series[series].page_range(page - first_pages_[series]);
    if (held_[series]) compute(series, bytes, buffer.reserve(bytes.size));
  }
}

void PatchedPages::read(size_t series, int64_t offset, std::span<std::byte> out) {
  const Counted reader(readers_, most_readers_);
  const Series& own = catalog_.series[series];
  const bool strided = held_[series].value_or(HeldSeries{}).strided;
  const int64_t pages = strided ? ceil_div(kStridedSpanBytes, own.page) : 1;
  const Range wanted{offset, std::ssize(out)};
  for (int64_t at = offset; at < wanted.end();) {
    const Range bytes = own.page_range(at / own.page / pages * pages, pages);
    const Range part = intersect(bytes, wanted);
    std::byte* to = out.data() + (at - offset);
    if (part == bytes) {
      compute(series, bytes, to);
    } else {
      std::memcpy(to, cached(series, bytes).get() + (at - bytes.begin),
                  static_cast<size_t>(part.size));
    }
    at = part.end();
  }
}

std::shared_ptr<std::byte> PatchedPages::cached(size_t series, Range bytes) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(
      spans_, [&](const Span& span) { return span.series == series && span.begin == bytes.begin; });
  if (found != spans_.end()) {
    std::rotate(found, std::next(found), spans_.end());
    return spans_.back().bytes;
  }
  // Gate and up may be read in turn, each with its codes and its scales.
  const size_t each = bytes.size < kStridedSpanBytes ? 4 : 2;
  while (spans_.size() >= each * most_readers_) spans_.erase(spans_.begin());
  // Two threads may compute one span, which costs no more than one waiting for the other.
  lock.unlock();
  std::shared_ptr<std::byte> fresh = allocate_result(bytes.size);
  compute(series, bytes, fresh.get());
  lock.lock();
  spans_.push_back({series, bytes.begin, fresh});
  return fresh;
}

void PatchedPages::compute(size_t series, Range bytes, std::byte* to) {
  const Series& own = catalog_.series[series];
  base_.read(held_[series].value_or(HeldSeries{}), bytes, to);
  for (int64_t at = bytes.begin; at < bytes.end(); at += own.page) {
    const int64_t number = first_pages_[series] + at / own.page;
    const std::span page(to + (at - bytes.begin),
                         static_cast<size_t>(own.page_range(at / own.page).size));
    std::uint64_t digest = digest_page(page);
    bool changed = false;
    for (const PatchFile& patch : patches_) {
      const PageEntry entry = patch.entry(number);
      if (entry.before != digest) {
        if (&patch == &patches_.front()) fail_wrong_base(own, number, digest);
        patch.fail_damaged("its table contradicts its fingerprints");
      }
      patch.apply(entry, own.width, page);
      changed |= entry.size != 0;
      if (entry.size != 0) digest = entry.after;
    }
    if (changed && digest_page(page) != digest) {
      patches_.back().fail_damaged(fmt::format("{} does not come out as it should", own.name));
    }
  }
}

void PatchedPages::fail_wrong_base(const Series& series, int64_t page, std::uint64_t digest) const {
  std::string cause = "It is another model or is damaged, or an earlier patch is missing";
  for (const PatchFile& patch : patches_) {
    if (const PageEntry entry = patch.entry(page); entry.size != 0 && entry.after == digest) {
      cause = fmt::format("It has the changes of {} already", patch.name());
    }
  }
  fail("{} is not what the patch {} was made from: {} differs. {}", base_.name(),
       patches_.front().name(), series.name, cause);
}

}  // namespace reloom
