#pragma once

#include <new>
#include <system_error>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "reloom/reloom.h"

namespace reloom {

enum class SaveStep : std::uint8_t;

struct Weights::State {
  Checkpoint checkpoint;
};

struct WeightsAccess {
  static Weights make(Checkpoint checkpoint) {
    return Weights(std::make_shared<Weights::State>(Weights::State{std::move(checkpoint)}));
  }
  static const Checkpoint& checkpoint(const Weights& weights) { return weights.state_->checkpoint; }
  // Null if the target is like none.
  static const Checkpoint* release(const Target& target) {
    return target.like ? &checkpoint(*target.like) : nullptr;
  }
  static SaveReport save(const Weights& weights, const fs::path& destination, const Target& target,
                         const SaveOptions& options, const RunOptions& run, SaveStep step);
};

// Runs a public call, so that the system's refusals reach the caller as Error too. What a caller's
// own callback throws passes through.
template <typename Action>
decltype(auto) public_call(Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const std::system_error& error) {
    throw_error(error.what());
  } catch (const std::bad_alloc&) {
    throw_error("out of memory");
  }
}

}  // namespace reloom
