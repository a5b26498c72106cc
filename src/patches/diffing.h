#pragma once

#include <string>
#include <vector>

#include "base/runner.h"
#include "patches/patch_file.h"
#include "patches/series_source.h"

namespace reloom {

// Of those that bear on the logits. `first` and `second` name the two.
void require_same_settings(const Checkpoint& before, const Checkpoint& after,
                           const std::string& first, const std::string& second);

// Finds the changes from one checkpoint to another.
class Differ {
 public:
  // Throws if they differ in what a patch cannot hold.
  Differ(const Checkpoint& before, const Checkpoint& after, Runner& runner);

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  // Warnings of other differences, which a patch leaves out.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

  // Reads both. What the writer gets depends on neither threads nor memory.
  void run(PatchWriter& writer);

 private:
  struct Room {
    Buffer sides;
    Buffer delta;
  };

  [[nodiscard]] bool is_strided(size_t series) const;
  PageChanges compare(size_t series, Range bytes, Room& room);

  Runner& runner_;
  SeriesSource before_;
  SeriesSource after_;
  Catalog catalog_;
  std::vector<HeldSeries> held_before_;
  std::vector<HeldSeries> held_after_;
  std::vector<std::string> notes_;
};

}  // namespace reloom
