#include "live/delivery_packer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "codecs/keeping.h"
#include "live/delivery_boxes.h"
#include "plan/encoder.h"
#include "plan/task_builder.h"
#include "plan/unrounding.h"

namespace reloom {
namespace {

std::vector<const OutputTensor*> pointers_to(const std::vector<OutputTensor>& tensors) {
  std::vector<const OutputTensor*> pointers;
  pointers.reserve(tensors.size());
  for (const OutputTensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

std::string describe_matrix_at(const Model& model, const StoredTensor& stored, const Box& box) {
  const std::vector<Piece> pieces = stored.pieces_in(box);
  if (pieces.size() != 1 || pieces[0].parameter == Piece::kPadding) return "tensor " + stored.name;
  return describe_matrix(model, pieces[0].parameter, pieces[0].region[kExpert].begin);
}

void read_released(const OutputTensor& first, const OutputTensor& plane, const Box& box,
                   std::byte* out) {
  const SourceChunk& chunk = released_plane(first, plane);
  const int64_t start = chunk.payload().offset;
  for_each_run(cells_of(plane, box), all_cells_of(plane),
               [&](int64_t offset, int64_t own, int64_t length) {
                 chunk.blob().read(start + offset, {out + own, static_cast<size_t>(length)});
               });
}

}  // namespace

struct Packer::Room {
  std::span<std::byte> take(int64_t size) {
    return {blocks.emplace_back(allocate_result(size)).get(), static_cast<size_t>(size)};
  }

  Worker worker;
  std::vector<std::shared_ptr<std::byte>> blocks{};
};

Packer::Packer(std::shared_ptr<const DeliveryPlan> plan, std::span<const float> peaks)
    : plan_(std::move(plan)),
      delivery_(plan_->delivery()),
      reader_(delivery_.source()),
      peaks_(delivery_.source(), pointers_to(delivery_.arrangement().tensors())) {
  if (peaks.size() != delivery_.peak_count()) {
    fail("the plan needs {} peaks, not {}", delivery_.peak_count(), peaks.size());
  }
  for (const Job& job : plan_->jobs()) {
    const std::optional<size_t> peak = plan_->peak_of(job);
    if (!peak) continue;
    const OutputTensor& first =
        delivery_.arrangement().tensors()[delivery_.weights()[job.weight].first];
    const StoredTensor& stored = *first.stored;
    const int64_t matrix = matrix_at(stored.shape, job.box.origin);
    if (!std::isfinite(peaks[*peak])) {
      fail_unencodable(
          describe_matrix_at(delivery_.source().model(), stored, matrix_box(stored.shape, matrix)));
    }
    peaks_.give(first, matrix, peaks[*peak]);
  }
}

void Packer::check_sizes(const Job& job, std::span<const std::byte> values,
                         std::span<const std::span<std::byte>> parcels) const {
  const OutputTensor* gathered = plan_->gathered(job);
  bool fits = std::ssize(values) == (gathered == nullptr ? 0 : gathered->bytes(job.box.shape)) &&
              parcels.size() == job.parcel_count;
  for (size_t index = 0; fits && index < parcels.size(); ++index) {
    fits = std::ssize(parcels[index]) == plan_->parcel(job.first_parcel + index).bytes;
  }
  if (fits) return;
  fail("the buffers for tensor {} do not have the sizes that the plan needs",
       delivery_.tensors()[delivery_.weights()[job.weight].first].name);
}

void Packer::pack(const Job& job, std::span<const std::byte> values,
                  std::span<const std::span<std::byte>> parcels) {
  check_sizes(job, values, parcels);
  Room room{{Gatherer(reader_)}};
  const Made made = make(job, values, room);
  for (size_t index = 0; index < parcels.size(); ++index) {
    const Parcel parcel = plan_->parcel(job.first_parcel + index);
    const Box all = delivery_.served_box(parcel.tensor, job.box).value_or(Box{});
    const std::byte* from = made[parcel.tensor - delivery_.weights()[job.weight].first].data();
    const int64_t size = size_of(delivery_.tensors()[parcel.tensor].dtype);
    for_each_run(relative_to(parcel.box, all), all.shape,
                 [&](int64_t at, int64_t own, int64_t length) {
                   std::memcpy(parcels[index].data() + own * size, from + at * size,
                               static_cast<size_t>(length * size));
                 });
  }
}

Packer::Made Packer::make(const Job& job, std::span<const std::byte> values, Room& room) {
  const ServedWeight& weight = delivery_.weights()[job.weight];
  const OutputTensor& first = delivery_.arrangement().tensors()[weight.first];
  const OutputTensor& wanted = weight.values ? *weight.values : first;
  if (plan_->gathered(job) == nullptr) {
    const std::span read = room.take(wanted.bytes(job.box.shape));
    request_band(wanted, job.box, read.data(), room.worker);
    room.worker.gatherer.gather(room.worker.requests);
    values = read;
  }
  if (first.encodes) return encode(job, wanted, values.data(), room);
  if (first.rounded == nullptr) return {values};
  const std::span restored = room.take(std::ssize(values));
  std::ranges::copy(values, restored.begin());
  const int64_t size = size_of(first.dtype);
  for_each_run(job.box, first.stored->shape, [&](int64_t at, int64_t own, int64_t length) {
    first.rounded->restore(at * size, restored.subspan(static_cast<size_t>(own * size),
                                                       static_cast<size_t>(length * size)));
  });
  return {restored};
}

Packer::Made Packer::encode(const Job& job, const OutputTensor& gathered, const std::byte* values,
                            Room& room) {
  const ServedWeight& weight = delivery_.weights()[job.weight];
  const std::span planes(&delivery_.arrangement().tensors()[weight.first], weight.count);
  const OutputTensor& first = planes.front();
  const StoredTensor& stored = *first.stored;
  const Box& box = job.box;
  const auto [rows, columns] = matrix_size(box.shape);
  Window window{matrix_size(stored.shape),
                {box.origin[box.origin.size() - 2], rows},
                {box.origin.back(), columns}};
  Window released = window;
  Made made;
  for (const OutputTensor& plane : planes) {
    const Dims cells = cells_of(plane, box).shape;
    const std::span own = room.take(volume(cells));
    made.emplace_back(own);
    window.planes[plane.plane] = {own.data(), cells.back(), plane.dtype, plane.grid.block.rows};
    if (first.released == nullptr) continue;
    Cells& theirs = released.planes[plane.plane] = window.planes[plane.plane];
    if (plane.grid.block == kWholeMatrix) theirs.first = room.take(volume(cells)).data();
    read_released(first, plane, box, theirs.first);
  }
  const SourceLines lines{plain_encoding(gathered.dtype),
                          {{values}, columns * size_of(gathered.dtype)},
                          {},
                          rows,
                          columns};
  const std::optional<float> peak =
      peaks_.of(first, matrix_at(stored.shape, box.origin), room.worker);
  const Codec& codec = *stored.codec;
  const DType trained = narrowest_dtype(delivery_.source(), stored.pieces_in(box));
  Portion all{{0, rows}, {0, columns}};
  const bool held =
      first.released == nullptr
          ? codec.encode(lines, {peak.value_or(0)}, window, nullptr)
          : Keeper().encode({codec, lines, trained, released, window, peak}, {&all, 1});
  if (!held) fail_unencodable(describe_matrix_at(delivery_.source().model(), stored, box));
  return made;
}

void Packer::finish() { reader_.settle(); }

}  // namespace reloom
