#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "codecs/format.h"
#include "models/settings.h"

// The rows that say where a stack keeps parameters. layouts/resolver.h turns them into layouts.
namespace reloom {

// How tensor parallel ranks share a tensor.
enum class Split : std::uint8_t {
  kWhole,
  kRows,
  kEachPart,     // A rank has its share of each part's rows, one after another.
  kColumns,      // Each rank has the whole bias.
  kRowsOrWhole,  // Specs differ, and a rank's tensor shows which it has.
  kVocabulary,   // Rows, after padding.
  kGroups,       // Rows, in whole `groups`. With more ranks than those, neighbours repeat one.
  kNoRank,       // Only a checkpoint has it.
};

// One stored tensor, for reading and for writing.
struct Place {
  // Within the layer, or from the top if it starts with "/". Further words are other spellings; in
  // Megatron the second is the local spec's. A "*" stands for "weight", and makes the row serve the
  // parts' biases too, as "bias". A "{}" stands for an expert's number, and gives each a tensor.
  std::string_view names;
  // Parameters, by their names within the layer, joined by rows. Those that are absent are skipped.
  std::string_view parts{};
  Split split = Split::kWhole;
  const Size* groups = nullptr;  // Each of this many groups has its share of every part in turn.
  bool alternating = false;      // The rows of two parts take turns.
  bool transposed = false;       // [in, out].
  // A word for each part, which torch_dist keeps apart, under the name, a dot and that word.
  std::string_view sections{};
  float shift = 0;                // What is stored is the value plus this.
  CodecPtr (*codec)() = nullptr;  // If it is quantized. The planes' suffixes follow its name.
  bool local_first = false;  // A checkpoint with both specs' keys lists the local spec's first.
  const Size* halved_heads = nullptr;  // In each of this many heads, the even rows come first.
  bool (*when)(const Settings& settings, int layer) = nullptr;  // Null: in any layer.
};
using Places = std::vector<Place>;

// What precedes the names of one tower's parameters in a stack. Further words are other spellings.
struct Stem {
  enum class Stacking : std::uint8_t { kNever, kAsAsked, kAlways };

  std::string_view layers{};  // Before a layer's number.
  std::string_view inner{};   // After it, for the modules in a layer that wraps others.
  std::string_view root{};    // Before all of that, and before names outside the layers.
  bool numbered_on = false;   // From the main tower's last layer, and not from 0.
  // Each module is a layer of its own, as in Megatron's hybrid models. With `inner`, they are
  // counted after that.
  bool layer_a_module = false;
  Stacking stacking = Stacking::kNever;  // Whether one tensor holds every layer's.
  std::string_view side_layers{};        // In place of `layers`, for a module that is `aside`.
  std::string_view wrapped{};  // After a layer's prefix, for all but the modules that wrap it.
};

// The words of a row's `names`, `parts` or `sections`.
std::vector<std::string_view> words_of(std::string_view text);

}  // namespace reloom
