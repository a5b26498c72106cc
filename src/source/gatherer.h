#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "kernels/kernels.h"
#include "source/checked_reader.h"
#include "source/decoder.h"
#include "source/move.h"

namespace reloom {

// Reads regions of a source's parameters into memory, in any arrangement and dtype. It works
// through cache-sized slabs, so its own memory stays small. One for each thread.
class Gatherer {
 public:
  // The most that it holds.
  static constexpr int64_t kScratch = 3 * kMiB;

  explicit Gatherer(CheckedReader& reader) : reader_(&reader), decoder_(&reader) {}
  // Only for run_moves(), on chunks that are in memory.
  Gatherer() = default;

  // Requests made together share their reads where they interleave.
  void gather(std::span<const Request> requests);
  // From this fragment alone, which is how replicas are read.
  void gather(const Fragment& fragment, const Request& request);

  // The request's rows where they lie, in their own encoding, if they are in memory as lines of
  // one chunk and have no CRC to pass.
  std::optional<SourceLines> view(size_t parameter, const Region& region);

  void run_moves(std::vector<Move>& moves);

  // `offset` is in the chunk's blob.
  void read(const SourceChunk& chunk, int64_t offset, std::span<std::byte> out);

 private:
  struct Slab;

  void run(const Move& move);
  void run_decoded(const Move& move);
  // The slab lies in the window that the decoder holds.
  void decode_slab(const Move& move, const Slab& slab);
  void store(const Move& move, const Slab& slab, const SourceLines& in);
  SourceLines load(const Move& move, const Slab& slab);
  Lines<const std::byte> load_lines(const SourceChunk& chunk, int64_t offset, int64_t lines,
                                    int64_t line_bytes, int64_t stride, Buffer& buffer);
  [[nodiscard]] bool scatter(const Move& move, const Slab& slab, SourceLines in, std::byte* to);

  CheckedReader* reader_ = nullptr;
  std::vector<Move> moves_;
  std::array<Buffer, 2> values_;
  std::array<Buffer, 2> scales_;
  Buffer converted_;
  Decoder decoder_{nullptr};
};

// What a thread needs to gather into memory of its own.
struct Worker {
  Gatherer gatherer;
  Buffer buffer{};
  std::vector<Request> requests{};
};

std::vector<Worker> make_workers(int count, CheckedReader& reader);

}  // namespace reloom
