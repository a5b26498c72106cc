#include "codecs/scheme.h"

#include <algorithm>

#include "base/text.h"

namespace reloom {
namespace {

constexpr int64_t kLongestSide = int64_t{1} << 20;

int64_t parse_side(std::string_view option, std::string_view text) {
  const auto side = parse_count(text);
  if (!side || *side < 1 || *side > kLongestSide) {
    fail("'{}' needs sizes from 1 to {}, as in group=32 or block=128x128", option, kLongestSide);
  }
  return *side;
}

void set_block(Scheme& scheme, const Block& block) {
  if (scheme.block) fail("{} takes one of group=N, block=RxC and channel", scheme.name);
  scheme.block = block;
}

void take_option(Scheme& scheme, std::string_view option) {
  const std::string_view value = option.substr(option.find('=') + 1);
  if (option.starts_with("group=")) {
    set_block(scheme, {1, parse_side(option, value)});
  } else if (option.starts_with("block=")) {
    const size_t by = std::min(value.find('x'), value.size());
    set_block(scheme, {parse_side(option, value.substr(0, by)),
                       parse_side(option, value.substr(std::min(by + 1, value.size())))});
  } else if (option == "channel") {
    set_block(scheme, {1, Block::kAll});
  } else if (option == "asymmetric") {
    scheme.asymmetric = true;
  } else if (option == "activations") {
    scheme.activations = true;
  } else if (option == "e8m0") {
    scheme.e8m0 = true;
  } else if (option == "pow2") {
    scheme.pow2 = true;
  } else if (option == "nearest") {
    scheme.search = false;
  } else if (option == "static") {
    fail(
        "static scales for activations need calibration data, which Reloom does not have; to keep "
        "a release's, use --like RELEASE");
  } else if (option.empty() || !scheme.dialect.empty()) {
    fail("'{}' is not an option of {}", option, scheme.name);
  } else {
    scheme.dialect = option;
  }
}

void refuse_read_only(std::string_view name) {
  if (name == "gptq" || name == "awq") {
    fail(
        "{} is read but not written: it needs calibration data, which Reloom does not have. "
        "--quant int4 needs none",
        name);
  }
  if (name == "nf4" || name == "fp4") {
    fail(
        "bitsandbytes' {} is read but not written: bitsandbytes quantizes a plain model as it "
        "loads it. For an engine, use --quant int4 or nvfp4",
        name);
  }
}

}  // namespace

Scheme parse_scheme(std::string_view text) {
  size_t end = text.find(':');
  Scheme scheme{std::string(text.substr(0, end))};
  refuse_read_only(scheme.name);
  while (end != std::string_view::npos) {
    text.remove_prefix(end + 1);
    end = text.find(',');
    take_option(scheme, text.substr(0, end));
  }
  return scheme;
}

}  // namespace reloom
