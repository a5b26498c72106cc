#include "plan/task_builder.h"

#include <algorithm>
#include <iterator>

#include "base/crc32.h"
#include "plan/unrounding.h"

namespace reloom {
namespace {

// From here up, buffers start on a page.
constexpr int64_t kPageAlignedSize = 256 * kKiB;

int64_t buffer_size(std::span<const Task> tasks) {
  int64_t largest = 0;
  for (const Task& task : tasks) largest = std::max(largest, task.end() - task.begin());
  return std::max(largest + FileWriter::alignment(), kPageAlignedSize);
}

// Where in the file a band's cells of a plane go. The size is 0 if another band starts them.
Range place_of(const Band& band, size_t plane) {
  const OutputTensor output = OutputTensor::plane_of(*band.segment->tensor->stored, plane);
  return {band.segment->plane_offsets.at(plane) + output.offset_of(band.box),
          output.starts_cells(band.box) ? output.bytes(band.box.shape) : 0};
}

size_t count_planes(const Band& band) { return band.segment->plane_offsets.size(); }

bool lies_in(const Task& task, int64_t offset) {
  return offset >= task.begin() && offset < task.end();
}

// The ranges of the file outside a task that its bands' planes go to, in order. Neighbours are one,
// since a small write costs as much as a large one.
std::vector<Range> places_elsewhere(const Task& task) {
  std::vector<Range> places;
  for (const Band& band : task.bands) {
    for (size_t plane = 1; plane < count_planes(band); ++plane) {
      const Range place = place_of(band, plane);
      if (place.size > 0 && !lies_in(task, place.begin)) places.push_back(place);
    }
  }
  std::ranges::sort(places, {}, &Range::begin);
  std::vector<Range> joined;
  for (const Range& place : places) {
    if (!joined.empty() && joined.back().end() == place.begin) {
      joined.back().size += place.size;
    } else {
      joined.push_back(place);
    }
  }
  return joined;
}

// With room to put those that can hold a page at their own offset from one.
int64_t room_for(std::span<const Range> places) {
  const int64_t page = FileWriter::alignment();
  int64_t room = 0;
  for (const Range& place : places) room += place.size + (place.size >= page ? 2 * page : 0);
  return room;
}

}  // namespace

void request_band(const OutputTensor& tensor, const Box& band, std::byte* out, Worker& worker) {
  if (tensor.verbatim == nullptr && !tensor.loose && tensor.rounded == nullptr) {
    return tensor.request(band, out, worker.requests);
  }
  const int64_t offset = tensor.offset_of(band);
  const std::span bytes(out, static_cast<size_t>(tensor.bytes(band.shape)));
  if (tensor.loose) {
    tensor.loose->bytes.blob->read(tensor.loose->bytes.offset + offset, bytes);
  } else if (tensor.verbatim != nullptr) {
    worker.gatherer.read(*tensor.verbatim, tensor.verbatim->payload().offset + offset, bytes);
  } else {
    std::vector<Request> requests;
    tensor.request(band, out, requests);
    worker.gatherer.gather(requests);
    tensor.rounded->restore(offset, bytes);
  }
}

int64_t TaskBuilder::memory_for(std::span<const Task> tasks) {
  int64_t encoder = 0;
  int64_t by_products = 0;
  for (const Task& task : tasks) {
    for (const Band& band : task.bands) {
      if (count_planes(band) == 0) continue;
      encoder = std::max(encoder, Encoder::memory_for(*band.segment->tensor));
    }
    by_products = std::max(by_products, room_for(places_elsewhere(task)));
  }
  return buffer_size(tasks) + Gatherer::kScratch + encoder + by_products;
}

TaskBuilder::TaskBuilder(CheckedReader& reader, CheckedReader* base, Peaks& peaks,
                         std::span<const Task> tasks)
    : worker_{Gatherer(reader)}, encoder_(reader, base, peaks), largest_(buffer_size(tasks)) {}

void TaskBuilder::encode(const Task& task, std::byte* data, Losses& losses) {
  const std::vector<Range> places = places_elsewhere(task);
  const int64_t page = FileWriter::alignment();
  std::byte* spare =
      places.empty() ? nullptr : by_products_.reserve(std::max(room_for(places), kPageAlignedSize));
  int64_t used = 0;
  for (const auto& [offset, size] : places) {
    if (size >= page) used = round_up(used, page) + offset % page;
    runs_.push_back({offset, spare + used, size});
    used += size;
  }
  const auto memory_at = [&](const Range& place) -> std::byte* {
    if (place.size == 0) return nullptr;
    if (lies_in(task, place.begin)) return data + (place.begin - task.begin());
    const Run& run = *std::prev(std::ranges::upper_bound(runs_, place.begin, {}, &Run::offset));
    return run.data + (place.begin - run.offset);
  };
  for (const Band& band : task.bands) {
    std::vector<std::byte*> planes;
    while (planes.size() < count_planes(band)) {
      planes.push_back(memory_at(place_of(band, planes.size())));
    }
    if (!planes.empty()) encoder_.encode(*band.segment->tensor, band.box, planes, &losses);
  }
}

void TaskBuilder::build(const Task& task, TaskRecord& record) {
  std::byte* data = worker_.buffer.reserve(largest_) + task.begin() % FileWriter::alignment();
  const auto at = [&, begin = task.begin()](int64_t offset) { return data + (offset - begin); };
  const auto put = [&](int64_t offset, const std::string& bytes) {
    std::ranges::copy(std::as_bytes(std::span(bytes)), at(offset));
  };
  runs_.clear();
  encode(task, data, record.losses);
  worker_.requests.clear();
  for (const Band& band : task.bands) {
    const OutputTensor& tensor = *band.segment->tensor;
    if (!tensor.encodes) request_band(tensor, band.box, at(band.offset), worker_);
  }
  worker_.gatherer.gather(worker_.requests);

  int64_t start = task.begin();
  for (const Band& band : task.bands) {
    const Frame* frame = band.segment->frame.get();
    if (frame == nullptr) continue;
    const int64_t tail = band.offset + band.size;
    const std::uint32_t crc = crc32({at(band.offset), static_cast<size_t>(band.size)});
    if (band.is_first()) put(band.begin(), frame->head);
    if (!band.shares_a_crc()) {
      put(tail, frame->tail_with(crc));
      continue;
    }
    record.crcs.push_back(crc);
    if (!band.is_last()) continue;
    runs_.push_back({start, at(start), tail - start});
    start = band.end();
  }
  if (start < task.end()) runs_.push_back({start, at(start), task.end() - start});
}

void TaskBuilder::write(FileWriter& writer, TaskRecord& record) const {
  for (const auto& [offset, data, size] : runs_) {
    writer.write(offset, {data, static_cast<size_t>(size)}, record.leftovers);
  }
}

}  // namespace reloom
