#pragma once

#include <memory>
#include <vector>

#include "checkpoint/lora/changes.h"

namespace reloom {

// A source as the merged tensors over it share it.
class MergeBase;
std::shared_ptr<MergeBase> make_merge_base(std::shared_ptr<const Source> source);

// The f32 bytes of `tensor`, which is from join_rows: the base's values plus the updates, computed
// on each read. The updates' rows are the tensor's, and no two have an expert in common.
BlobPtr merged_blob(std::shared_ptr<MergeBase> base, StoredTensor tensor,
                    std::vector<Update> updates);

}  // namespace reloom
