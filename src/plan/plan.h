#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plan/output_tensor.h"

namespace reloom {

// A box of a tensor at its place in a file.
struct Segment {
  const OutputTensor* tensor = nullptr;
  Box box;
  std::shared_ptr<const Frame> frame{};  // Null if the payload stands bare.
  int64_t offset = 0;                    // Of the frame, or else of the payload.
  // For the first of a tensor's encoded planes: where each of them starts in the same file.
  std::vector<int64_t> plane_offsets{};

  [[nodiscard]] int64_t head_size() const { return frame ? std::ssize(frame->head) : 0; }
  [[nodiscard]] int64_t payload_size() const { return tensor->bytes(box.shape); }
  [[nodiscard]] int64_t size() const {
    return head_size() + payload_size() + (frame ? std::ssize(frame->tail) : 0);
  }
};

// Every byte of a file of weights: a header, then segments back to back. It depends on the model
// and the options alone.
struct PlannedFile {
  std::string path;  // Within the output folder.
  std::string header;
  std::vector<Segment> segments{};

  [[nodiscard]] int64_t size() const {
    return segments.empty() ? std::ssize(header) : segments.back().offset + segments.back().size();
  }
  void append(Segment segment) {
    segment.offset = size();
    segments.push_back(std::move(segment));
  }
  // Fills in `plane_offsets`, once all are appended.
  void link_planes();
};

// Part or all of a segment's payload.
struct Band {
  const Segment* segment = nullptr;
  Box box;
  int64_t offset = 0;  // In the file.
  int64_t size = 0;

  [[nodiscard]] bool is_first() const { return offset == segment->offset + segment->head_size(); }
  [[nodiscard]] bool is_last() const {
    return offset + size == segment->offset + segment->head_size() + segment->payload_size();
  }
  // Then its record's CRC is known only once all the bands' are.
  [[nodiscard]] bool shares_a_crc() const { return segment->frame && !(is_first() && is_last()); }
  // With the frame's head if it is the first, and the tail if it is the last.
  [[nodiscard]] int64_t begin() const { return is_first() ? segment->offset : offset; }
  [[nodiscard]] int64_t end() const {
    return is_last() ? segment->offset + segment->size() : offset + size;
  }
};

// A contiguous range of one file, built in memory and written at once.
struct Task {
  size_t file = 0;
  std::vector<Band> bands;

  [[nodiscard]] int64_t begin() const { return bands.front().begin(); }
  [[nodiscard]] int64_t end() const { return bands.back().end(); }
};

// For the chosen files, in order. Together they cover each segment once, but for encoded planes
// after a tensor's first. Its tasks write those, and have bands for the ones that lie within them.
std::vector<Task> plan_tasks(std::span<const PlannedFile> files, Range chosen,
                             const BandLimits& limits);

}  // namespace reloom
