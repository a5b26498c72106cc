#include "tensor/box.h"

namespace reloom {

Dims::Dims(std::span<const int64_t> values) {
  for (const int64_t value : values) push_back(value);
}

Dims Dims::zeros(size_t rank) {
  Dims dims;
  for (size_t axis = 0; axis < rank; ++axis) dims.push_back(0);
  return dims;
}

void Dims::push_back(int64_t value) {
  if (rank_ == kMaxRank) fail("tensors may have at most {} axes", kMaxRank);
  values_[rank_++] = value;
}

int64_t volume(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail("the shape {} has a negative size", to_string(shape));
    count = checked_mul(count, size);
  }
  return count;
}

Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride = checked_mul(stride, std::max<int64_t>(shape[axis], 1));
  }
  return strides;
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (const int64_t value : dims) text += fmt::format("{}{}", text.size() > 1 ? ", " : "", value);
  return text + "]";
}

bool Box::lies_in(const Dims& outer) const {
  if (origin.size() != outer.size() || shape.size() != outer.size()) return false;
  for (size_t axis = 0; axis < outer.size(); ++axis) {
    if (origin[axis] < 0 || shape[axis] < 0 || shape[axis] > outer[axis] ||
        origin[axis] > outer[axis] - shape[axis]) {
      return false;
    }
  }
  return true;
}

}  // namespace reloom
