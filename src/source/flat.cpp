#include "source/flat.h"

#include <algorithm>
#include <array>
#include <utility>

namespace reloom {
namespace {

class FlatBlob final : public Blob {
 public:
  FlatBlob(const Model& model, std::shared_ptr<WorkerPool> pool, size_t parameter, DType dtype)
      : Blob(model[parameter].name, model[parameter].values() * size_of(dtype)),
        model_(model),
        pool_(std::move(pool)),
        parameter_(parameter),
        dtype_(dtype) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const int64_t each = size_of(dtype_);
    if (offset % each != 0 || std::ssize(out) % each != 0) {
      fail("internal error: {} was read from within a value", name());
    }
    Worker worker = pool_->take();
    gather_flat(worker, model_, parameter_, {offset / each, std::ssize(out) / each}, dtype_,
                out.data());
    pool_->give_back(std::move(worker));
  }

  const Model& model_;
  std::shared_ptr<WorkerPool> pool_;
  size_t parameter_;
  DType dtype_;
};

}  // namespace

DType reading_dtype(const Source& source, size_t parameter) {
  const Storage& storage = source.storage(parameter);
  return is_opaque(source, parameter) ? storage.origin.dtype : exact_dtype(storage.encoding);
}

void gather_flat(Worker& worker, const Model& model, size_t parameter, Range values, DType dtype,
                 std::byte* to) {
  const int64_t rows = model[parameter].size[kRow];
  const int64_t columns = model[parameter].size[kColumn];
  const std::array<int64_t, 3> strides = {rows * columns, columns, 1};
  worker.requests.clear();
  for (int64_t at = values.begin; at < values.end();) {
    const int64_t left = values.end() - at;
    Region region = {{{at / strides[kExpert], 1}, {at / columns % rows, 1}, {at % columns, 1}}};
    region[kColumn].size = std::min(left, columns - region[kColumn].begin);
    if (region[kColumn].size == columns) {
      region[kRow].size = std::min(left / columns, rows - region[kRow].begin);
      if (region[kRow].size == rows) region[kExpert].size = left / strides[kExpert];
    }
    worker.requests.push_back(
        {parameter, region, to + (at - values.begin) * size_of(dtype), strides, dtype});
    at += region[kExpert].size * region[kRow].size * region[kColumn].size;
  }
  worker.gatherer.gather(worker.requests);
}

ContainerTensor reshaped(const Source& source, std::shared_ptr<WorkerPool> pool, size_t parameter,
                         const Dims& shape) {
  const DType dtype = reading_dtype(source, parameter);
  const BlobPtr blob =
      std::make_shared<FlatBlob>(source.model(), std::move(pool), parameter, dtype);
  ContainerTensor tensor{dtype, shape, {{Box::whole(shape), blob, 0, blob->size()}}};
  if (const Format& origin = source.storage(parameter).origin; origin != Format{dtype}) {
    tensor.computed_from = origin;
  }
  return tensor;
}

std::string describe_position(const Dims& shape, int64_t index) {
  Dims position = Dims::zeros(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    position[axis] = index % shape[axis];
  }
  return to_string(position);
}

}  // namespace reloom
