#pragma once

#include <string>
#include <vector>

#include "patches/catalog.h"
#include "source/source.h"

// Which series a source's parameter has. Stored patches hold what these give, so it cannot change.
namespace reloom {

// Whether any tensor is in a codec.
bool holds_codec(const Source& source);
// Whether any of it is in a codec, or was computed from one.
bool is_quantized(const Source& source, size_t parameter);
// Whether all of it is in one codec.
bool is_all_coded(const Source& source, size_t parameter);
// Whether it is also whole lines of cells of each plane, as all that shares its tensors is.
bool has_own_cells(const Source& source, size_t parameter);
// Those that hold some of it, each once.
std::vector<const CodedTensor*> coded_tensors(const Source& source, size_t parameter);

// In the narrowest dtype that is exact.
Series values_series(const Source& source, size_t parameter);
Series cells_series(const Parameter& parameter, const CodedTensor& coded, size_t plane);
Series plane_series(const Model& model, const CodedTensor& coded, size_t plane);

// A tensor that holds this series of cells or of a plane, or null if the source has it otherwise.
const CodedTensor* find_coded(const Source& source, size_t parameter, const Series& series);
// For the error, where it has.
std::string describe_holding(const Source& source, size_t parameter, const Series& series);

}  // namespace reloom
