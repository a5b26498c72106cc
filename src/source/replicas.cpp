#include "source/replicas.h"

#include <algorithm>
#include <cstring>

#include "source/gatherer.h"

namespace reloom {
namespace {

struct Comparison {
  const Fragment* replica;
  Range rows;
};

// As tied weights are in a file of torch's.
bool shares_bytes_with_original(const Source& source, const Fragment& replica) {
  const Piece& piece = replica.piece;
  const auto originals = source.fragments(piece.parameter, piece.region[kExpert].begin);
  if (originals.size() != 1 || replica.coded != nullptr) return false;
  const SourceChunk& first = *originals.front().values;
  const SourceChunk& second = *replica.values;
  return &first.blob() == &second.blob() && originals.front().piece == piece &&
         originals.front().shift == replica.shift && first.dtype() == second.dtype() &&
         first.payload().offset == second.payload().offset &&
         first.payload().strides == second.payload().strides;
}

[[noreturn]] void fail_mismatch(const Source& source, const Fragment& replica) {
  const Piece& piece = replica.piece;
  const Fragment& first = source.fragments(piece.parameter, piece.region[kExpert].begin).front();
  const bool tied = (source.model()[piece.parameter].name == "embedding" ||
                     replica.values->tensor_name() == "lm_head.weight") &&
                    first.values->tensor_name() != replica.values->tensor_name();
  fail("tensor {} in {} should repeat tensor {}, but their values differ{}",
       replica.values->tensor_name(), replica.values->blob().name(), first.values->tensor_name(),
       tied ? ". The config ties them; if the model was trained untied, set tie_word_embeddings to "
              "false"
            : "");
}

}  // namespace

void check_replicas(CheckedReader& reader, Runner& runner) {
  constexpr int64_t kBandValues = 128 * kKiB;
  const Source& source = reader.source();
  std::vector<Comparison> comparisons;
  for (const Fragment& replica : source.replicas()) {
    if (!source.flaws(replica.piece.parameter).missing.empty()) continue;
    if (shares_bytes_with_original(source, replica)) continue;
    const auto& [experts, rows, columns] = replica.piece.region;
    const int64_t step = ceil_div(kBandValues, columns.size);
    for (int64_t row = rows.begin; row < rows.end(); row += step) {
      comparisons.push_back({&replica, {row, std::min(step, rows.end() - row)}});
    }
  }
  const int count = runner.workers_for(2 * Gatherer::kScratch);
  std::vector<Worker> workers = make_workers(count, reader);
  std::vector<std::uint8_t> differs(comparisons.size());
  runner.for_each(comparisons.size(), count, [&](size_t index, size_t worker) {
    const auto& [replica, rows] = comparisons[index];
    auto& [gatherer, buffer, requests] = workers[worker];
    Request request{replica->piece.parameter, replica->piece.region};
    request.region[kRow] = rows;
    request.strides = {0, request.region[kColumn].size, 1};
    request.dtype = exact_dtype(
        common_encoding(replica->encoding(), source.storage(request.parameter).encoding));
    if (const DType own = source.storage(request.parameter).origin.dtype; !is_weight_dtype(own)) {
      request.dtype = own;
    }
    const int64_t size = rows.size * request.region[kColumn].size * size_of(request.dtype);
    std::byte* first = request.to = buffer.reserve(2 * size);
    gatherer.gather({&request, 1});
    request.to += size;
    gatherer.gather(*replica, request);
    differs[index] = std::memcmp(first, request.to, static_cast<size_t>(size)) == 0 ? 0 : 1;
  });
  reader.settle(&runner);  // First, since damage is the better explanation of a difference.
  for (size_t index = 0; index < comparisons.size(); ++index) {
    if (differs[index] != 0) fail_mismatch(source, *comparisons[index].replica);
  }
}

}  // namespace reloom
