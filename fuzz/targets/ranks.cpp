// A pickle, taken as ranks' DTensors or ShardedTensors and as a trainer's whole state. The input is
// also tried as a file of before PyTorch 1.6.
#include <cstdint>
#include <string>

#include "../../tests/cpp/containers/rank_pickles.h"
#include "containers/torch_ranks.h"
#include "containers/torch_search.h"
#include "harness.h"

namespace reloom::fuzz {

void run(const std::string& input) {
  BlobPtr blob = archive_around(input);
  tolerate([&] { require_in_bounds(read_torch_rank(blob, 0)); });
  tolerate([&] { require_in_bounds(read_torch_ranks(2, [&](int64_t /*rank*/) { return blob; })); });
  tolerate([&] { require_in_bounds(find_state_dict(blob).tensors); });
  tolerate([&] { require_in_bounds(find_state_dict(string_blob("bare", input)).tensors); });
}

}  // namespace reloom::fuzz
