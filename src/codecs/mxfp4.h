#pragma once

#include <vector>

#include "codecs/codec.h"

namespace reloom {

// E2M1 codes, each times a power of two that 32 of them share. Its planes are the codes, as
// [rows, columns / 2], and the scales. Of the dtypes, each of one byte, the first is written.
struct Mxfp4Form {
  std::vector<DType> codes = {DType::kU8};
  std::vector<DType> scales = {DType::kU8};
  bool search = true;
  // GPT-OSS's codes have an axis for the bytes of a block, and only its family's rows hold them.
  bool blocked = false;
};

CodecPtr mxfp4_codec(const Mxfp4Form& form, Naming naming);

// GPT-OSS's form. Its planes are "_blocks" and "_scales".
CodecPtr mxfp4_codec();
// The same with ".blocks" and ".scales", as OpenAI's code names them.
CodecPtr dotted_mxfp4_codec();

}  // namespace reloom
