#include "verify/scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "base/stop_point.h"
#include "verify/causes.h"
#include "verify/cell_faults.h"
#include "verify/ladders.h"

namespace reloom {
namespace {

struct ScaleCensus {
  int64_t non_finite = 0;
  int64_t negative = 0;
  int64_t zero = 0;
};

// Without their sign, floats are in the order of their bits.
template <typename Bits>
void count_scales(std::span<const std::byte> cells, Bits least_non_finite, ScaleCensus& census) {
  constexpr auto kSign = static_cast<Bits>(Bits{1} << (8 * sizeof(Bits) - 1));
  int non_finite = 0;
  int negative = 0;
  int zero = 0;
  for (size_t at = 0; at < cells.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &cells[at], sizeof bits);
    const auto magnitude = static_cast<Bits>(bits & (kSign - 1));
    non_finite += magnitude >= least_non_finite ? 1 : 0;
    negative += bits > kSign ? 1 : 0;
    zero += magnitude == 0 ? 1 : 0;
  }
  census = {census.non_finite + non_finite, census.negative + negative, census.zero + zero};
}

ScaleCensus take_census(const SourceChunk& plane, Worker& worker) {
  constexpr int64_t kStep = 256 * kKiB;
  const DType dtype = plane.dtype();
  const int64_t bytes = volume(plane.box().shape) * size_of(dtype);
  ScaleCensus census;
  for (int64_t at = 0; at < bytes; at += kStep) {
    const std::span cells(worker.buffer.reserve(kStep),
                          static_cast<size_t>(std::min(kStep, bytes - at)));
    worker.gatherer.read(plane, plane.payload().offset + at, cells);
    if (dtype == DType::kF32) {
      count_scales<std::uint32_t>(cells, 0x7F800000, census);
    } else if (dtype == DType::kF8E4M3) {
      count_scales<std::uint8_t>(cells, 0x7F, census);
    } else {
      count_scales<std::uint16_t>(cells, dtype == DType::kBF16 ? 0x7F80 : 0x7C00, census);
    }
  }
  return census;
}

// A scale of zero is right for a block of zeros. These are the values under one that are not.
int64_t count_erased(const CodedTensor& coded, size_t plane) {
  const Dims& shape = coded.stored->shape;
  const auto [rows, columns] = matrix_size(shape);
  const int64_t band = ceil_div(64 * kKiB, columns);
  std::array<std::vector<float>, 2> values;
  CellReader reader(nullptr);
  int64_t erased = 0;
  for (int64_t matrix = 0; matrix < volume(shape) / (rows * columns); ++matrix) {
    for (int64_t first = 0; first < rows; first += band) {
      stop_point();
      const Window window =
          reader.read(coded, matrix, intersect({first, band}, {0, rows}), {0, columns});
      const auto decode = [&](std::vector<float>& out) {
        out.resize(static_cast<size_t>(window.rows.size * window.columns.size));
        coded.codec().decode(window, {{reinterpret_cast<std::byte*>(out.data())},
                                      window.columns.size * size_of(DType::kF32)});
      };
      decode(values[0]);
      const Cells& cells = window.planes[plane];
      for (std::byte* cell = cells.first; cell < cells.row(window.rows.size - 1) + cells.stride;
           cell += size_of(cells.dtype)) {
        // These bytes are a small positive number in each dtype.
        if (scale_at(cell, cells.dtype, 0) == 0)
          std::fill_n(cell, size_of(cells.dtype), std::byte{0x38});
      }
      decode(values[1]);
      for (size_t at = 0; at < values[0].size(); ++at)
        erased += values[0][at] != values[1][at] ? 1 : 0;
    }
  }
  return erased;
}

std::optional<std::string> find_bad_scales(const CodedTensor& coded, Worker& worker) {
  const Ladder* ladder = ladder_of(coded.codec());
  for (const size_t plane : scale_planes(coded)) {
    const SourceChunk& chunk = *coded.planes[plane].chunk;
    const ScaleCensus census = take_census(chunk, worker);
    const auto describe = [&](int64_t count, std::string_view what) {
      return fmt::format("in {}, {} of {} scales {} {}", chunk.tensor_name(), count,
                         volume(chunk.box().shape), count == 1 ? "is" : "are", what);
    };
    if (census.non_finite != 0) return describe(census.non_finite, "NaN or infinite");
    // AutoRound gives integers' extra negative code to the peak, by the sign of the scale.
    if (census.negative != 0 && ladder != nullptr && !ladder->is_integer) {
      return describe(census.negative, "negative");
    }
    if (census.zero == 0) continue;
    // A faint block's scale may underflow in FP8.
    const int64_t excused = chunk.dtype() == DType::kF8E4M3 ? volume(coded.stored->shape) / 64 : 0;
    if (count_erased(coded, plane) > excused) {
      return describe(census.zero, "zero, over codes that are not");
    }
  }
  return std::nullopt;
}

// Weights are seldom above 1, and codes mostly are.
std::optional<Finding> find_absurd_values(const MatrixAt& matrix) {
  constexpr float kLargestCode = 6;
  constexpr float kLeastShrinking = 256;
  const auto corner = CodedCorner::of(matrix);
  if (!corner) return std::nullopt;
  const float peak = peak_of(corner->decode());
  if (!(peak >= kLargestCode)) return std::nullopt;
  if (const auto plane = corner->unit_scales()) {
    return Finding{"", std::string(cause::kScaleLost),
                   fmt::format("{} is 1, and values reach {:.3g}. Export it again with its scales",
                               corner->plane_name(*plane), peak)};
  }
  for (const CellFault& fault : known_cell_faults(corner->coded())) {
    if (fault.cause != cause::kScaleInverted) continue;
    const float undone = peak_of(corner->decode(fault.undos));
    if (!(undone > 0 && undone * kLeastShrinking < peak)) continue;
    return Finding{
        "", std::string(fault.cause),
        fmt::format("{} {}; values reach {:.3g}, and {:.3g} once `reloom repair` has undone that",
                    corner->plane_name(fault.undos.begin()->first), fault.detail, peak, undone)};
  }
  return std::nullopt;
}

// The name of the first of the matrices that engines join this one to, or nothing.
std::string first_of_fused(const std::string& tensor) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kJoined = {
      {{".k_proj.", ".q_proj."},
       {".v_proj.", ".q_proj."},
       {".up_proj.", ".gate_proj."},
       {".w3.", ".w1."}}};
  for (const auto& [own, first] : kJoined) {
    const size_t at = tensor.rfind(own);
    if (at != std::string::npos) return std::string(tensor).replace(at, own.size(), first);
  }
  return "";
}

const SourceChunk* global_scale_of(const CodedTensor& coded) {
  if (coded.codec().precision != "nvfp4") return nullptr;
  const SourceChunk* last = coded.planes.back().chunk;
  return volume(last->box().shape) == 1 ? last : nullptr;
}

// Engines quantize FP8 again under the largest scale, but take one of NVFP4's as it is.
std::optional<std::string> find_unshared(const CodedTensor& coded, const CodedTensor& first) {
  const std::array chunks = {global_scale_of(coded), global_scale_of(first)};
  if (chunks[0] == nullptr || chunks[1] == nullptr) return std::nullopt;
  std::array<float, 2> scales{};
  for (size_t at = 0; at < 2; ++at) {
    chunks[at]->blob().read(chunks[at]->payload().offset,
                            std::as_writable_bytes(std::span(&scales[at], 1)));
  }
  if (!(std::abs(scales[0] - scales[1]) > 1e-4F * std::abs(scales[1]))) return std::nullopt;
  return fmt::format(
      "{} is {:.6g} and {} is {:.6g}, but an engine joins the two and takes one for both. Decode "
      "it with --dtype f32, and quantize that again",
      chunks[0]->tensor_name(), scales[0], chunks[1]->tensor_name(), scales[1]);
}

}  // namespace

std::vector<Finding> check_scales(CheckedReader& reader, Runner& runner) {
  const Source& source = reader.source();
  const Model& model = source.model();
  std::map<std::string_view, const CodedTensor*> by_name;
  for (const CodedTensor* coded : coded_tensors(source)) by_name[coded->stored->name] = coded;
  if (by_name.empty()) return {};
  const int count = runner.workers_for(Gatherer::kScratch + 2 * kMiB);
  std::vector<Worker> workers = make_workers(count, reader);
  std::vector<std::vector<Finding>> by_parameter(model.parameters().size());
  runner.for_each(by_parameter.size(), count, [&](size_t index, size_t worker) {
    if (!source.flaws(index).missing.empty() || model[index].values() == 0) return;
    std::map<std::string, std::string> details;  // By cause.
    std::set<const CodedTensor*> seen;
    for (int64_t expert = 0; expert < model[index].size[kExpert]; ++expert) {
      const MatrixAt matrix{&source, index, expert, &workers[worker]};
      if (matrix.coded() == nullptr) continue;
      const CodedTensor& coded = *matrix.coded()->coded;
      if (auto found = find_absurd_values(matrix)) details.emplace(found->cause, found->detail);
      if (!seen.insert(&coded).second) continue;
      if (const auto bad = find_bad_scales(coded, workers[worker])) {
        details.emplace(cause::kBadScale, *bad);
      }
      const auto first = by_name.find(first_of_fused(coded.stored->name));
      if (first == by_name.end()) continue;
      if (const auto apart = find_unshared(coded, *first->second)) {
        details.emplace(cause::kScalesUnshared, *apart);
      }
    }
    // A scale that is wrong is also unlike its partner's.
    if (details.size() > 1) details.erase(std::string(cause::kScalesUnshared));
    for (auto& [cause, detail] : details) {
      by_parameter[index].push_back({model[index].name, cause, std::move(detail)});
    }
  });
  std::vector<Finding> findings;
  for (std::vector<Finding>& some : by_parameter) {
    std::ranges::move(some, std::back_inserter(findings));
  }
  return findings;
}

void drop_explained(std::span<const Finding> scales, std::vector<Finding>& findings) {
  std::set<std::string_view> explained;
  for (const Finding& scale : scales) {
    if (scale.cause != cause::kScalesUnshared) explained.insert(scale.parameter);
  }
  std::erase_if(findings, [&](const Finding& finding) {
    return finding.cause == cause::kOutOfRange && explained.contains(finding.parameter);
  });
}

}  // namespace reloom
