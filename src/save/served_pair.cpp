#include "save/served_pair.h"

#include <algorithm>
#include <array>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <utility>

#include "base/text.h"
#include "patches/diffing.h"
#include "plan/task_builder.h"
#include "save/like.h"
#include "source/replicas.h"

namespace reloom {
namespace {

// Planes that are encoded together, or one tensor, and the one of them by which bands are cut.
struct Unit {
  std::vector<size_t> tensors;
  const OutputTensor* lead = nullptr;
};

Target hf_target() { return {.layout = "hf"}; }

std::vector<const OutputTensor*> sorted_by_name(const Arrangement& arrangement) {
  std::map<std::string, const OutputTensor*> named;
  for (const OutputTensor& tensor : arrangement.tensors()) named[tensor.name()] = &tensor;
  std::vector<const OutputTensor*> sorted;
  sorted.reserve(named.size());
  for (const auto& [name, tensor] : named) sorted.push_back(tensor);
  return sorted;
}

void require_same_tensors(const std::vector<const OutputTensor*>& ours,
                          const std::vector<const OutputTensor*>& served, const Checkpoint& own,
                          const Checkpoint& theirs) {
  const auto forms = [](const std::vector<const OutputTensor*>& tensors) {
    std::vector<std::string> all;
    all.reserve(tensors.size());
    for (const OutputTensor* tensor : tensors) {
      all.push_back(fmt::format("{} {}", tensor->name(), to_string(tensor->shape())));
    }
    std::ranges::sort(all);
    return all;
  };
  const auto require_within = [](const auto& some, const auto& others, const Checkpoint& first,
                                 const Checkpoint& second) {
    std::vector<std::string> extra;
    std::ranges::set_difference(some, others, std::back_inserter(extra));
    if (extra.empty()) return;
    fail("{} has {}, which {} lacks. A patch cannot add, drop or resize a tensor",
         first.path.string(), list_some(extra), second.path.string());
  };
  const std::vector<std::string> held = forms(ours);
  const std::vector<std::string> wanted = forms(served);
  require_within(held, wanted, own, theirs);
  require_within(wanted, held, theirs, own);
}

// Where a band lies in one of a unit's tensors. A matrix's first has the cells that all share.
Range bytes_of_band(const OutputTensor& lead, size_t member, const Box& band) {
  if (!lead.encodes) return {lead.offset_of(band), lead.bytes(band.shape)};
  const OutputTensor plane = OutputTensor::plane_of(*lead.stored, member);
  return {plane.offset_of(band), plane.starts_cells(band) ? plane.bytes(band.shape) : 0};
}

// What all threads share to read one side.
struct Reading {
  Reading(const Source& source, const std::vector<const OutputTensor*>& all)
      : tensors(all), reader(source), peaks(source, all) {}

  const std::vector<const OutputTensor*>& tensors;
  CheckedReader reader;
  Peaks peaks;
};

// One for each thread and side.
class BandReader {
 public:
  explicit BandReader(Reading& side)
      : side_(side), worker_{Gatherer(side.reader)}, encoder_(side.reader, nullptr, side.peaks) {}

  // Where the band of each of the unit's tensors now is.
  std::vector<std::byte*> read(const Unit& unit, const Box& band, std::span<const Range> places) {
    std::vector<std::byte*> starts;
    for (const Range& place : places) {
      starts.push_back(buffers_[starts.size()].reserve(place.size));
    }
    const OutputTensor& first = *side_.tensors[unit.tensors.front()];
    if (first.encodes) {
      encoder_.encode(first, band, starts, nullptr);
      return starts;
    }
    worker_.requests.clear();
    for (size_t member = 0; member < places.size(); ++member) {
      const OutputTensor& tensor = *side_.tensors[unit.tensors[member]];
      const auto [offset, size] = places[member];
      if (size == 0) continue;
      if (tensor.loose) {
        const Chunk& bytes = tensor.loose->bytes;
        bytes.blob->read(bytes.offset + offset, {starts[member], static_cast<size_t>(size)});
      } else {
        request_band(tensor, band, starts[member], worker_);
      }
    }
    worker_.gatherer.gather(worker_.requests);
    return starts;
  }

 private:
  Reading& side_;
  Worker worker_;
  Encoder encoder_;
  std::array<Buffer, Window::kMostPlanes> buffers_;
};

}  // namespace

struct ServedPair::Task {
  std::shared_ptr<const Unit> unit;
  Box band;
};

ServedPair::Side::Side(const Checkpoint& opened, const Checkpoint& served)
    : checkpoint(completed_from(served, opened)),
      arrangement(checkpoint, hf_target(), &served),
      by_name(sorted_by_name(arrangement)) {}

ServedPair::ServedPair(const Checkpoint& before, const Checkpoint& after, const Checkpoint& served)
    : before_(before, served), after_(after, served) {
  const Arrangement own(served, hf_target(), &served);
  const std::vector<const OutputTensor*> wanted = sorted_by_name(own);
  for (const Side* side : {&before_, &after_}) {
    require_same_settings(served, side->checkpoint, served.path.string(),
                          side->checkpoint.path.string());
    require_same_tensors(side->by_name, wanted, side->checkpoint, served);
  }
  for (const OutputTensor* tensor : wanted) {
    entries_.push_back(
        {tensor->name(), tensor->dtype, served.long_shapes.of(tensor->name(), tensor->shape())});
  }
}

std::vector<ServedPair::Task> ServedPair::plan(const BandLimits& limits) const {
  const auto index_of = [&](const OutputTensor& tensor) {
    const auto found =
        std::ranges::lower_bound(entries_, tensor.name(), {}, &SafetensorsEntry::name);
    return static_cast<size_t>(found - entries_.begin());
  };
  std::vector<Task> tasks;
  // In the layout's order, in which a source's records are best read.
  for (const OutputTensor& tensor : after_.arrangement.tensors()) {
    const OutputTensor& other = *before_.by_name[index_of(tensor)];
    if (!tensor.loose && !other.loose && tensor.stored->shape != other.stored->shape) {
      fail("the two checkpoints hold {} in different arrangements; carry both or neither",
           tensor.name());
    }
    const bool other_leads = tensor.loose || (other.encodes && !tensor.encodes) ||
                             (other.transposes && !tensor.transposes && !tensor.encodes);
    const OutputTensor& lead = other_leads ? other : tensor;
    if (lead.is_by_product() || lead.bytes(lead.stored->shape) == 0) continue;
    const auto unit = std::make_shared<Unit>(Unit{{index_of(lead)}, &lead});
    for (size_t plane = 1; lead.encodes && plane < lead.stored->codec->planes.size(); ++plane) {
      unit->tensors.push_back(index_of(OutputTensor::plane_of(*lead.stored, plane)));
    }
    const Box whole = Box::whole(lead.stored->shape);
    for (const Box& band : cut_into_bands(lead, whole, limits.for_box(lead, whole))) {
      tasks.push_back({unit, band});
    }
  }
  return tasks;
}

void ServedPair::read(Runner& runner, int64_t scratch,
                      const std::function<void(const Stretch&, size_t worker)>& visit) const {
  int64_t total = 0;
  for (const SafetensorsEntry& entry : entries_) total += entry.bytes();
  const std::vector<Task> tasks = plan(BandLimits(runner.memory() / 2, total));
  int64_t most = 0;
  for (const auto& [unit, band] : tasks) {
    const OutputTensor& lead = *unit->lead;
    int64_t held = Gatherer::kScratch + (lead.encodes ? Encoder::memory_for(lead) : 0);
    for (size_t member = 0; member < unit->tensors.size(); ++member) {
      held += bytes_of_band(lead, member, band).size;
    }
    most = std::max(most, held);
  }
  runner.expect(total);

  Reading before(*before_.checkpoint.source, before_.by_name);
  Reading after(*after_.checkpoint.source, after_.by_name);
  for (Reading* side : {&before, &after}) check_replicas(side->reader, runner);
  const int workers = runner.workers_for(2 * most + scratch);
  std::deque<std::pair<BandReader, BandReader>> readers;
  while (std::ssize(readers) < workers) readers.emplace_back(before, after);
  runner.for_each(tasks.size(), workers, [&](size_t index, size_t worker) {
    const auto& [unit, band] = tasks[index];
    std::vector<Range> places;
    while (places.size() < unit->tensors.size()) {
      places.push_back(bytes_of_band(*unit->lead, places.size(), band));
    }
    const std::vector<std::byte*> old = readers[worker].first.read(*unit, band, places);
    const std::vector<std::byte*> now = readers[worker].second.read(*unit, band, places);
    for (size_t member = 0; member < places.size(); ++member) {
      const auto size = static_cast<size_t>(places[member].size);
      if (size == 0) continue;
      visit({unit->tensors[member], places[member].begin, {old[member], size}, {now[member], size}},
            worker);
      runner.advance(places[member].size);
    }
  });
  for (Reading* side : {&before, &after}) side->reader.settle(&runner);
}

}  // namespace reloom
