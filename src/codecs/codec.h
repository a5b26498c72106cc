#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "codecs/format.h"
#include "codecs/plane.h"
#include "kernels/quantize.h"

namespace reloom {

// What a dialect calls a codec's planes, and which tensors it gives it.
struct Naming {
  std::string dialect;
  std::vector<std::string> suffixes;  // One for each plane.
  // The end of a tensor's name that the suffixes replace, such as "weight".
  std::string replaces{};
  // False for a tensor that the config gives to another codec. Empty: true for all.
  std::function<bool(std::string_view tensor)> applies{};
};

// What a codec states about itself.
struct CodecTraits {
  enum class Writing : std::uint8_t {
    kNever,
    kByCopying,  // Its planes cannot be made from the weights alone.
    kByEncoding,
  };
  // Over what the encoder needs the largest magnitude, which costs a pass before the tasks.
  enum class Peak : std::uint8_t {
    kNone,
    kMatrix,
    kFusedMatrices,  // With those that an engine joins to it: q, k and v, or gate and up.
  };

  std::string name;       // As `--quant` and `inspect` give it: "fp8-block".
  std::string precision;  // What `verify` says that values were rounded to: "fp8".
  std::string label;      // For notes: "FP8 weights".
  // Whatever decoding depends on, besides the name and the planes' blocks.
  std::string variant{};
  std::vector<Plane> planes;  // The codes first.
  Writing writing = Writing::kByEncoding;
  Peak peak_of = Peak::kNone;
  bool ragged = true;      // A row may end within a block.
  bool sums_loss = false;  // Otherwise the loss is measured by decoding.
  // Only the tensors that a family's rows give it can hold it. Others suit any projection.
  bool needs_rows = false;
  // The kernels take its planes as they are, so that no blob decodes it.
  std::optional<Encoding> fused{};
  // Its config says that rounding errors were pushed onto other columns, as GPTQ does.
  bool compensated = false;
};

// Where an encoder's scales come from.
struct Scaling {
  // Those that the window's cells hold already, and that stay. With any, so do all cells of planes
  // whose block is the whole matrix.
  enum class Given : std::uint8_t {
    kNone,
    kMatrix,
    kAll,  // Only the codes are written.
  };

  float peak = 0;  // As `peak_of` asks. Only without given scales.
  Given given = Given::kNone;
};

// One way to quantize a tensor, with its settings. It never changes, and any thread may use it.
class Codec : public CodecTraits {
 public:
  Codec(CodecTraits traits, Naming naming);
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  virtual ~Codec() = default;

  // Writes f32 lines at any alignment. The window may start at any row. Its columns are whole
  // blocks of each plane, but for a plane whose blocks take all columns.
  virtual void decode(const Window& window, const Lines<std::byte>& out) const = 0;
  // Fills the window's cells, which are whole block()s, from bf16 or f32 lines. Each plane may be
  // in any of its dtypes. `loss` is null unless the traits say `sums_loss`. False if a value cannot
  // be held; one past what given scales reach is clipped.
  [[nodiscard]] virtual bool encode(const SourceLines& in, const Scaling& scaling,
                                    const Window& window, Loss* loss) const;
  // With a `peak_of`: the largest magnitude that the matrix's scale in these cells holds with no
  // more than a rounding error.
  [[nodiscard]] virtual float capacity(const Window& window) const;

  // By default, the tensor's with one element for each block.
  [[nodiscard]] virtual Dims plane_shape(size_t plane, const Dims& values) const;
  // Whether a stored plane may have this shape. By default, only the one that is written.
  [[nodiscard]] virtual bool accepts(size_t plane, const Dims& shape, const Dims& values) const;
  // A tensor's shape from its planes alone. By default its codes are taken to be whole blocks, so a
  // codec whose packed rows may be padded must read what a plane states.
  [[nodiscard]] virtual Dims values_shape(std::span<const HeldPlane> held) const;
  // For a codec whose settings differ from tensor to tensor and are stored in a plane: the one that
  // decodes this tensor, with the same planes but perhaps other blocks. By default null, for
  // itself.
  [[nodiscard]] virtual CodecPtr bound_to(const Dims& values,
                                          std::span<const HeldPlane> held) const;

  // For `sample`, in a codec that needs rows: the bytes to draw a plane's from. Empty: any.
  [[nodiscard]] virtual std::vector<std::uint8_t> likely_bytes(size_t plane,
                                                               double deviation) const;

  // The least box that can be encoded alone, given the peak.
  [[nodiscard]] Block block() const { return block_; }
  // A window that is decoded starts at a multiple of this many columns.
  [[nodiscard]] int64_t column_unit() const { return column_unit_; }
  // False if the config that declared it gave this tensor to another.
  [[nodiscard]] bool applies_to(std::string_view tensor) const;
  [[nodiscard]] std::string plane_name(size_t plane, std::string_view tensor) const;
  // The tensor whose codes would have this name, if any.
  [[nodiscard]] std::optional<std::string> tensor_with_codes(std::string_view key) const;
  // What it is decoded to by default, in a model whose other weights are `usual`.
  [[nodiscard]] DType decoded_dtype(DType usual) const;
  // Throws unless a tensor of that shape can hold it.
  void check_shape(std::string_view tensor, const Dims& values) const;
  // For a plane in the shape that is written.
  [[nodiscard]] Grid grid(size_t plane, const Dims& values, DType dtype) const;
  // Whether the same cells mean the same values to both, whatever their planes are called.
  [[nodiscard]] bool decodes_like(const Codec& other) const;

  std::string dialect;

 private:
  Naming naming_;
  Block block_;
  int64_t column_unit_ = 1;
};

// For when an encoder returns false.
[[noreturn]] void fail_unencodable(std::string_view what);

}  // namespace reloom
