#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "runtime/stream.h"

namespace reloom {

// Hyper-connections: a token's state is several streams, end to end.
class HyperStream final : public Stream {
 public:
  explicit HyperStream(const PassContext& pass);

  void embed() override;
  void run_layer(int layer) override;
  void finish(Range tokens, Activations& out) override;

 private:
  // Fills `weights_` for these tokens, before any sigmoid. `scales` are those of the rows that read
  // each stream, then of those that write each, and then of those for each pair.
  void weigh(int layer, const std::string& mix, Range tokens,
             std::initializer_list<std::string_view> scales);
  void read_streams(Range tokens, Activations& out);
  // Replaces the streams with a mix of them and `added_`.
  void write_streams(int64_t token);

  int64_t streams_;
  float epsilon_;
  int64_t rounds_;
  Activations flat_;
  Activations weights_;
  Activations read_;
  Activations added_;
};

}  // namespace reloom
