#include "api/state.h"
#include "runtime/forward.h"
#include "verify/fingerprint.h"
#include "verify/repair.h"
#include "verify/verify.h"

namespace reloom {
namespace {

const Source& source_of(const Weights& weights) {
  return *WeightsAccess::checkpoint(weights).source;
}

template <typename Action>
auto read_whole(const Weights& weights, const RunOptions& run, Action action) {
  return public_call([&] {
    source_of(weights).require_flawless();
    Runner runner(run);
    CheckedReader reader(source_of(weights));
    return action(reader, runner);
  });
}

}  // namespace

Fingerprint Weights::fingerprint(const RunOptions& run) const {
  return read_whole(*this, run, take_fingerprint);
}

Tensor Weights::logits(const Tokens& tokens, const RunOptions& run) const {
  return read_whole(*this, run, [&](CheckedReader& reader, Runner& runner) {
    return compute_logits(reader, tokens, runner);
  });
}

Verdict verify(const Weights& a, const Weights& b, const VerifyOptions& options,
               const RunOptions& run) {
  return public_call([&] {
    return verify_pair(WeightsAccess::checkpoint(a), WeightsAccess::checkpoint(b), options, run);
  });
}

Verdict verify(const Weights& weights, const VerifyOptions& options, const RunOptions& run) {
  return public_call(
      [&] { return verify_alone(WeightsAccess::checkpoint(weights), options, run); });
}

RepairReport repair(const Weights& broken, const fs::path& destination, const Weights& base,
                    const Target& target, const SaveOptions& options, const RunOptions& run) {
  return public_call([&] {
    return repair_checkpoint(WeightsAccess::checkpoint(broken), WeightsAccess::checkpoint(base),
                             destination, target, options, run);
  });
}

}  // namespace reloom
