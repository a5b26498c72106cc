#include "models/modules/no_positions.h"

#include "base/made_once.h"
#include "models/launch.h"
#include "models/module.h"

namespace reloom {
namespace {

constexpr const char* kPositionsField = "position_embedding_type";

void read_no_positions(const Json& fields, Settings& stated) {
  const auto type = optional_value<std::string>(fields, kPositionsField).value_or("none");
  if (type != "none") refuse_field(kPositionsField, type, "positions, in a family that has none");
  stated.set(kRotaryShare, 0);
}

}  // namespace

const Module& modules::no_positions() {
  return made_once([] {
    return Module{
        .name = "no positions",
        .settings = {{nullptr, kPositionsField, "--position-embedding-type"}},
        .read_fields = read_no_positions,
        .write_fields = [](const Settings&,
                           Launch& launch) { launch.fields[kPositionsField] = "none"; },
    };
  });
}

}  // namespace reloom
