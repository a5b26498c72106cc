#pragma once

#include <vector>

#include "source/source.h"

namespace reloom {

// The stride of an axis with one index says nothing.
bool is_row_major(const Dims& shape, const Dims& strides);

// Whether a tensor is known to be one row-major chunk, without reading any framing.
bool is_one_run(const ContainerTensor& tensor);

// A tensor's elements in row-major order, from its chunks. It is an error unless they tile it.
BlobPtr joined_blob(const Container::value_type& entry, std::vector<const SourceChunk*> parts);

}  // namespace reloom
