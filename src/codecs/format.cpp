#include "codecs/format.h"

#include "codecs/codec.h"

namespace reloom {

std::string_view Format::name() const {
  return codec ? std::string_view{codec->name} : name_of(dtype);
}

bool Format::operator==(const Format& other) const {
  return dtype == other.dtype &&
         (codec == other.codec || (codec && other.codec && codec->decodes_like(*other.codec)));
}

Format common_format(const Format& a, const Format& b) {
  if (a == b) return a;
  return {a.dtype == b.dtype ? a.dtype : DType::kF32};
}

}  // namespace reloom
