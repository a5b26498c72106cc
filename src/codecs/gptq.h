#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/json_fwd.h"
#include "codecs/codec.h"

namespace reloom {

// Unsigned codes, less a zero point and times a scale that a group of a row's columns share. Its
// planes are the codes, the scales and the zero points, all transposed, and then any indices.
struct GptqForm {
  enum class Packing : std::uint8_t {
    kGptq,        // A word holds neighbouring columns' codes. Zero points are stored less one.
    kGptqSecond,  // Zero points are stored as they are.
    kAwq,         // A word holds 4-bit codes of eight rows, the even rows first.
  };
  struct Sizes {
    int bits = 4;
    int64_t group = 128;  // Or Block::kAll.
    bool operator==(const Sizes&) const = default;
  };

  Packing packing = Packing::kGptq;
  Sizes sizes;
  bool indexed = false;    // A plane gives each column's group.
  bool symmetric = false;  // The config says that every zero point is the middle code.
  // What the config gives some modules instead. The shapes of a tensor's planes suit only its own.
  std::vector<Sizes> overrides{};
  std::shared_ptr<const Json> settings{};  // Those that declared it, which a copy keeps.
};

CodecPtr gptq_codec(const GptqForm& form);

// Null for another codec.
const GptqForm* gptq_form(const Codec& codec);

}  // namespace reloom
