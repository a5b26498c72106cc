// A bundle of parcels, as it reaches a worker. The checksum is added here, or none would pass it.
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/crc32.h"
#include "harness.h"
#include "live/bundles.h"

namespace reloom::fuzz {

void run(const std::string& input) {
  const std::uint32_t checksum = crc32(std::as_bytes(std::span(input)));
  const std::string sealed =
      input + std::string(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
  for (const std::string& bundle : {input, sealed}) {
    std::vector<std::byte> matrix(size_t{4} * 8 * 2);
    std::vector<std::byte> scalar(4);
    const std::array boxes{
        BoxBytes{.tensor = 0, .box = {.origin = {4, 0}, .shape = {4, 8}}, .bytes = matrix},
        BoxBytes{.tensor = 1, .box = {}, .bytes = scalar}};
    tolerate([&] { Assembly(boxes, true).take(std::as_bytes(std::span(bundle))); });
  }
}

}  // namespace reloom::fuzz
