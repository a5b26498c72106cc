#include "patches/diffing.h"

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "base/json.h"
#include "base/text.h"
#include "layouts/mtp.h"
#include "models/carried.h"
#include "models/comparing.h"
#include "patches/series_forms.h"
#include "source/replicas.h"

namespace reloom {
namespace {

constexpr int64_t kMostTaskBytes = 8 * kMiB;

// Passes the tasks' results to the writer in order, and holds only so many that come early.
class InOrder {
 public:
  InOrder(PatchWriter& writer, int64_t most_bytes) : writer_(writer), most_bytes_(most_bytes) {}

  void run(size_t task, const std::function<PageChanges()>& action) {
    try {
      add(task, action());
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      failed_ = true;
      moved_.notify_all();
      throw;
    }
  }

 private:
  void add(size_t task, PageChanges changes) {
    std::unique_lock lock(mutex_);
    const int64_t size = std::ssize(changes.bytes) + kKiB;
    moved_.wait(lock,
                [&] { return failed_ || task == next_ || held_bytes_ + size <= most_bytes_; });
    if (failed_) return;
    held_bytes_ += size;
    held_.emplace(task, std::move(changes));
    while (const auto due = held_.extract(next_)) {
      writer_.add(due.mapped());
      held_bytes_ -= std::ssize(due.mapped().bytes) + kKiB;
      ++next_;
    }
    moved_.notify_all();
  }

  PatchWriter& writer_;
  int64_t most_bytes_;
  std::mutex mutex_;
  std::condition_variable moved_;
  std::map<size_t, PageChanges> held_;
  int64_t held_bytes_ = 0;
  size_t next_ = 0;
  bool failed_ = false;
};

Settings compared_settings(const Checkpoint& checkpoint, bool decoded) {
  if (!decoded || !checkpoint.model().is_carried()) return checkpoint.model().settings();
  Json config = *checkpoint.config;
  erase_quantization(config);
  return carried_settings(config);
}

void require_same_mtp(const SeriesSource& before, const SeriesSource& after) {
  const int ours = before.weights().model().layers(Tower::kMtp);
  const int theirs = after.weights().model().layers(Tower::kMtp);
  if (ours == theirs) return;
  fail("only {} has all of the {}. To restore it to the other, convert that with this as --config",
       (ours > theirs ? before : after).name(), kMtpRule);
}

bool same_bytes(const Blob& first, const Blob& second) {
  if (first.size() != second.size()) return false;
  for (int64_t at = 0; at < first.size(); at += kMiB) {
    const int64_t size = std::min(kMiB, first.size() - at);
    if (first.read_string(at, size) != second.read_string(at, size)) return false;
  }
  return true;
}

std::vector<std::string> other_differences(const Checkpoint& before, const Checkpoint& after) {
  std::vector<std::string> names;
  for (const auto& [name, blob] : after.companions) {
    const auto old = before.companions.find(name);
    // A trainer's save has none, and is patched in the place of a folder that has.
    const bool differs = old == before.companions.end() ? !before.companions.empty()
                                                        : !same_bytes(*old->second, *blob);
    if (differs) names.push_back(name);
  }
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "quantization_config"}) {
    const Json* old = find_value(*before.config, key);
    const Json* now = find_value(*after.config, key);
    if (old != nullptr && now != nullptr && *old != *now) names.emplace_back(key);
  }
  return names;
}

std::vector<HeldSeries> all_held(const std::vector<std::optional<HeldSeries>>& found) {
  std::vector<HeldSeries> all;
  all.reserve(found.size());
  for (const std::optional<HeldSeries>& held : found) all.push_back(held.value_or(HeldSeries{}));
  return all;
}

}  // namespace

void require_same_settings(const Checkpoint& before, const Checkpoint& after,
                           const std::string& first, const std::string& second) {
  if (before.model().is_carried() != after.model().is_carried()) {
    fail("{} is carried and {} is not, so their parameters have other names. Give --carry",
         before.model().is_carried() ? first : second,
         before.model().is_carried() ? second : first);
  }
  const bool decoded = holds_codec(*before.source) || holds_codec(*after.source);
  std::vector<std::string> differences;
  for (const auto& [setting, ours, theirs] :
       compare_settings(compared_settings(before, decoded), compared_settings(after, decoded))) {
    differences.push_back(
        fmt::format("'{}' is {} in {} but {} in {}", setting, ours, first, theirs, second));
  }
  if (!differences.empty()) {
    fail("{}. A patch holds weights alone, so both need the same settings", list_some(differences));
  }
}

Differ::Differ(const Checkpoint& before, const Checkpoint& after, Runner& runner)
    : runner_(runner), before_(before), after_(after) {
  require_same_settings(before, after, before_.name(), after_.name());
  require_same_mtp(before_, after_);
  catalog_ = after_.catalog(runner);
  held_before_ = all_held(before_.find(catalog_, after_.name()));
  held_after_ = all_held(after_.find(catalog_, "its other weights"));
  if (const auto names = other_differences(before, after); !names.empty()) {
    notes_.push_back(
        fmt::format("warning: a patch holds weights alone, so these stay as they are "
                    "in what is patched, though they differ in {}: {}",
                    after_.name(), list_some(names)));
  }
}

bool Differ::is_strided(size_t series) const {
  return held_before_[series].strided || held_after_[series].strided;
}

PageChanges Differ::compare(size_t series, Range bytes, Room& room) {
  const Series& own = catalog_.series[series];
  // Where it costs no more reads, a page at a time stays in the cache for all that is done to it.
  const int64_t step = is_strided(series) ? bytes.size : own.page;
  const int64_t half = round_up(step, 4 * kKiB);
  std::byte* const before = room.sides.reserve(2 * half);
  std::byte* const after = before + half;
  PageChanges changes{.series = series};
  for (int64_t at = bytes.begin; at < bytes.end(); at += step) {
    const Range part = intersect(bytes, {at, step});
    before_.read(held_before_[series], part, before);
    after_.read(held_after_[series], part, after);
    for (int64_t page = 0; page < part.size; page += own.page) {
      const auto size = static_cast<size_t>(std::min(own.page, part.size - page));
      changes.add({before + page, size}, {after + page, size}, own.width, room.delta);
    }
  }
  runner_.advance(bytes.size);
  return changes;
}

void Differ::run(PatchWriter& writer) {
  for (const SeriesSource* side : {&before_, &after_}) {
    CheckedReader reader(side->weights());
    check_replicas(reader, runner_);
  }
  const int64_t task_bytes = std::min(kMostTaskBytes, runner_.memory() / 16);
  const auto pages_of = [&](const Series& series) {
    return std::max<int64_t>(task_bytes / series.page, 1);
  };
  std::vector<size_t> starts = {0};  // Of each series' tasks.
  bool strided = false;
  for (const Series& series : catalog_.series) {
    strided |= is_strided(starts.size() - 1);
    starts.push_back(starts.back() +
                     static_cast<size_t>(ceil_div(series.pages(), pages_of(series))));
    runner_.expect(series.bytes);
  }
  // A task's changes may take as much as its pages, and twice that while they grow.
  const int workers = runner_.workers_for((strided ? 4 : 2) * task_bytes + 2 * Gatherer::kScratch);
  std::vector<Room> rooms(static_cast<size_t>(workers));
  InOrder in_order(writer, 2 * task_bytes);
  runner_.for_each(starts.back(), workers, [&](size_t task, size_t worker) {
    const auto series =
        static_cast<size_t>(std::ranges::upper_bound(starts, task) - starts.begin() - 1);
    const Series& own = catalog_.series[series];
    const int64_t first = static_cast<int64_t>(task - starts[series]) * pages_of(own);
    in_order.run(
        task, [&] { return compare(series, own.page_range(first, pages_of(own)), rooms[worker]); });
  });
  before_.settle(runner_);
  after_.settle(runner_);
}

}  // namespace reloom
