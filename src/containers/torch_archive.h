#pragma once

#include <functional>
#include <string>

#include "base/json_fwd.h"
#include "containers/container.h"

namespace reloom {

// Archives as torch.save writes them: an uncompressed zip of one pickle and its storages.

// The object in the archive at this range of the blob, after checking the pickle's CRC. Nothing is
// run. Dicts become objects, and lists, tuples and sets arrays. An instance becomes an object of
// its attributes, plus "__class__" ("module.Name") and "__args__" if it was built from any; a bare
// global such as torch.bfloat16 becomes {"__global__": "torch.bfloat16"}. State that is not a dict
// goes under "__state__", and the items of a list's subclass under "__items__". Keys that are not
// strings are spelled as JSON. What JSON cannot hold (bytes, NaN, infinity, huge integers,
// storages, cycles) becomes {"__opaque__": description}.
Json read_torch_object(const Blob& blob, int64_t offset, int64_t length);

// From an archive of one dict: the state dicts under the keys that `wanted_dict` accepts, with the
// tensors whose names `wanted_tensor` does. Each has one chunk.
std::map<std::string, Container> read_torch_state_dicts(
    const BlobPtr& blob, const std::function<bool(std::string_view)>& wanted_dict,
    const std::function<bool(std::string_view)>& wanted_tensor);

// An archive of `value`, spelled as read_torch_object gives it. Arrays become lists, and
// "__opaque__", "__state__" and "__items__" are errors. Its length is a multiple of 64.
std::string torch_object_archive(const Json& value);

// Around a row-major payload, this makes an archive of one tensor. The head's length and that of
// the whole archive are multiples of 64, so that payloads stay aligned in a file of archives.
Frame torch_tensor_frame(DType dtype, const Dims& shape);

// Where the elements are in an archive of one tensor, which must have this dtype and shape.
Payload locate_torch_tensor(const Blob& blob, int64_t offset, int64_t length, DType dtype,
                            const Dims& shape);

}  // namespace reloom
