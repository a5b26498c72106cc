#pragma once

#include <cstddef>
#include <span>

#include "base/runner.h"
#include "codecs/format.h"
#include "tensor/box.h"

namespace reloom {

// GPT-OSS's form. Its planes are "_blocks" and "_scales".
CodecPtr mxfp4_codec();
// The same with ".blocks" and ".scales", as OpenAI's code names them.
CodecPtr dotted_mxfp4_codec();

// For experts that are in memory as [expert, in, out], in bf16 or f32.
void encode_mxfp4_experts(std::span<const std::byte> values, DType dtype, const Dims& shape,
                          std::span<std::byte> codes, std::span<std::byte> scales, Runner& runner);

}  // namespace reloom
