#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/fork.h"
#include "patches/patch_file.h"
#include "patches/series_source.h"

namespace reloom {

// A checkpoint's series after some patches, computed as they are read. No byte is given out before
// its page has had the first patch's digest before, and the last one's after. Any thread may read.
class PatchedPages {
 public:
  // All the patches have this catalog. Throws unless they follow one another, and suit the base as
  // far as a few pages show.
  PatchedPages(const Checkpoint& base, Catalog catalog, std::vector<PatchFile> patches);

  [[nodiscard]] const std::string& name() const { return patches_.back().name(); }
  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  // Empty for a series that the base has no place for.
  [[nodiscard]] const std::optional<HeldSeries>& held(size_t series) const { return held_[series]; }

  void read(size_t series, int64_t offset, std::span<std::byte> out);

 private:
  // Pages that are computed together.
  struct Span {
    size_t series = 0;
    int64_t begin = 0;
    std::shared_ptr<std::byte> bytes;
  };

  void check_order() const;
  void probe();
  std::shared_ptr<std::byte> cached(size_t series, Range bytes);
  void compute(size_t series, Range bytes, std::byte* to);
  [[noreturn]] void fail_wrong_base(const Series& series, int64_t page, std::uint64_t digest) const;

  SeriesSource base_;
  Catalog catalog_;
  std::vector<PatchFile> patches_;
  std::vector<int64_t> first_pages_;
  std::vector<std::optional<HeldSeries>> held_;

  ForkSafeMutex mutex_;
  std::vector<Span> spans_;  // The one that was used last comes last.
  std::atomic<size_t> readers_ = 0;
  std::atomic<size_t> most_readers_ = 0;
};

}  // namespace reloom
