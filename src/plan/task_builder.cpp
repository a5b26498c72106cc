#include "plan/task_builder.h"

#include "base/crc32.h"

namespace reloom {
namespace {

// From here up, buffers start on a page.
constexpr int64_t kPageAlignedSize = 256 * kKiB;

int64_t buffer_size(std::span<const Task> tasks) {
  int64_t largest = 0;
  for (const Task& task : tasks) largest = std::max(largest, task.end() - task.begin());
  return std::max(largest + FileWriter::alignment(), kPageAlignedSize);
}

bool encodes(const Band& band) { return band.segment->tensor->encodes; }

// Where in the file a band's cells of a plane go. The size is 0 if another band starts them.
Range place_of(const Band& band, size_t plane) {
  const OutputTensor output = OutputTensor::plane_of(*band.segment->tensor->stored, plane);
  return {band.segment->plane_offsets.at(plane) + output.offset_of(band.box),
          output.starts_cells(band.box) ? output.bytes(band.box.shape) : 0};
}

size_t count_planes(const Band& band) {
  return encodes(band) ? band.segment->tensor->stored->codec->planes.size() : 0;
}

}  // namespace

void request_band(const OutputTensor& tensor, const Box& band, std::byte* out, Worker& worker) {
  if (tensor.verbatim == nullptr && !tensor.loose) {
    return tensor.request(band, out, worker.requests);
  }
  const Blob& blob = tensor.loose ? *tensor.loose->bytes.blob : tensor.verbatim->blob();
  const int64_t start =
      tensor.loose ? tensor.loose->bytes.offset : tensor.verbatim->payload().offset;
  blob.read(start + tensor.offset_of(band), {out, static_cast<size_t>(tensor.bytes(band.shape))});
}

int64_t TaskBuilder::memory_for(std::span<const Task> tasks) {
  const bool any = std::ranges::any_of(
      tasks, [](const Task& task) { return std::ranges::any_of(task.bands, encodes); });
  return buffer_size(tasks) + Gatherer::kScratch + (any ? Encoder::kScratch : 0);
}

TaskBuilder::TaskBuilder(CheckedReader& reader, CheckedReader* base, const Peaks& peaks,
                         std::span<const Task> tasks)
    : worker_{Gatherer(reader)}, encoder_(reader, base, peaks), largest_(buffer_size(tasks)) {}

// The planes after the first lie elsewhere in the file, and each band's part is a run of its own.
void TaskBuilder::encode(const Task& task, std::byte* data, Losses& losses) {
  if (std::ranges::none_of(task.bands, encodes)) return;
  const int64_t page = FileWriter::alignment();
  int64_t room = 0;
  for (const Band& band : task.bands) {
    for (size_t plane = 1; plane < count_planes(band); ++plane) {
      const int64_t size = place_of(band, plane).size;
      room += size + (size >= page ? 2 * page : 0);
    }
  }
  std::byte* spare = by_products_.reserve(std::max(room, kPageAlignedSize));
  int64_t used = 0;
  for (const Band& band : task.bands) {
    if (!encodes(band)) continue;
    std::vector<std::byte*> planes = {data + (band.offset - task.begin())};
    while (planes.size() < count_planes(band)) {
      const auto [offset, size] = place_of(band, planes.size());
      if (size >= page) used = round_up(used, page) + offset % page;
      planes.push_back(spare + used);
      if (size > 0) runs_.push_back({offset, spare + used, size});
      used += size;
    }
    encoder_.encode(*band.segment->tensor, band.box, planes, &losses);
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
    if (!encodes(band)) request_band(*band.segment->tensor, band.box, at(band.offset), worker_);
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
