#include "plan/plan.h"

#include <map>
#include <utility>

namespace reloom {
namespace {

// Whether both are parts of one matrix, such as an expert's gate and up.
bool share_a_matrix(const Segment& a, const Segment& b) {
  return a.tensor == b.tensor && a.box.origin.size() >= 2 &&
         std::equal(a.box.origin.begin(), a.box.origin.end() - 2, b.box.origin.begin());
}

class TaskList {
 public:
  explicit TaskList(const BandLimits& limits) : limits_(limits) {}

  void add_file(size_t file, std::span<const Segment> segments) {
    while (!segments.empty()) {
      if (segments[0].tensor->is_by_product()) {
        after_gap_ = after_gap_ || !makes_all_of(segments[0]);
        if (!after_gap_) add_band(segments[0], segments[0].box);
        segments = segments.subspan(1);
        continue;
      }
      // Transposed parts of a matrix read the same source lines, so they go in one task.
      size_t count = 1;
      int64_t size = segments[0].size();
      while (segments[0].tensor->transposes && count < segments.size() &&
             share_a_matrix(segments[0], segments[count])) {
        size += segments[count++].size();
      }
      if (count > 1 && size <= limits_.transposed) {
        make_room(file, size);
        for (const Segment& segment : segments.first(count)) add_band(segment, segment.box);
      } else {
        for (const Segment& segment : segments.first(count)) add_in_bands(file, segment);
      }
      segments = segments.subspan(count);
    }
  }

  std::vector<Task> take() { return std::move(tasks_); }

 private:
  // Then the latest task goes on past this plane, and does not end with every small matrix.
  [[nodiscard]] bool makes_all_of(const Segment& plane) const {
    if (tasks_.empty()) return false;
    const Band& last = tasks_.back().bands.back();
    return last.segment->tensor->stored == plane.tensor->stored && last.is_first() &&
           last.is_last();
  }

  void add_in_bands(size_t file, const Segment& segment) {
    const OutputTensor& tensor = *segment.tensor;
    for (const Box& box :
         cut_into_bands(tensor, segment.box, limits_.for_box(tensor, segment.box))) {
      make_room(file, tensor.bytes(box.shape));
      add_band(segment, box);
    }
  }

  void make_room(size_t file, int64_t size) {
    // The bound on bands keeps a task's list of moves small where tensors are tiny.
    constexpr size_t kMostBands = 1024;
    if (std::exchange(after_gap_, false) || tasks_.empty() || tasks_.back().file != file ||
        tasks_.back().bands.size() >= kMostBands ||
        tasks_.back().end() - tasks_.back().begin() + size > limits_.plain) {
      tasks_.push_back({file, {}});
    }
  }

  void add_band(const Segment& segment, const Box& box) {
    if (box.origin == segment.box.origin) next_offset_ = segment.offset + segment.head_size();
    const int64_t size = segment.tensor->bytes(box.shape);
    tasks_.back().bands.push_back({&segment, box, next_offset_, size});
    next_offset_ += size;
  }

  BandLimits limits_;
  std::vector<Task> tasks_;
  int64_t next_offset_ = 0;
  bool after_gap_ = false;
};

}  // namespace

void PlannedFile::link_planes() {
  std::map<std::pair<const StoredTensor*, size_t>, int64_t> offsets;
  for (const Segment& segment : segments) {
    const OutputTensor& tensor = *segment.tensor;
    if (tensor.encodes) offsets[{tensor.stored, tensor.plane}] = segment.offset;
  }
  for (Segment& segment : segments) {
    const OutputTensor& tensor = *segment.tensor;
    if (!tensor.encodes || tensor.is_by_product()) continue;
    for (size_t plane = 0; plane < tensor.stored->codec->planes.size(); ++plane) {
      segment.plane_offsets.push_back(offsets.at({tensor.stored, plane}));
    }
  }
}

std::vector<Task> plan_tasks(std::span<const PlannedFile> files, Range chosen,
                             const BandLimits& limits) {
  TaskList tasks(limits);
  for (int64_t file = chosen.begin; file < chosen.end(); ++file) {
    tasks.add_file(file, files[file].segments);
  }
  return tasks.take();
}

}  // namespace reloom
