// The pickle in an archive, taken as a trainer's settings, as state dicts and as one tensor.
#include <array>

#include "containers/pickle_json.h"
#include "containers/torch_archive.h"
#include "containers/zip_writer.h"
#include "harness.h"
#include "layouts/megatron/settings.h"

namespace reloom::fuzz {

void run(const std::string& input) {
  tolerate([&] {
    const Json value = pickle::to_json(pickle::Document(input));
    if (const Json* args = find_value(value, "args")) {
      resolve_megatron_model({settings_from_args(*args, "args")}, std::nullopt, Prefer::kNeither);
    }
  });
  const std::string storage(24, '\0');
  const std::array members = {zip::SmallMember{"archive/data.pkl", input}};
  const BlobPtr blob =
      string_blob("archive", framed(zip::frame(members, "archive/data/0", 24), storage));
  const auto any = [](std::string_view /*name*/) { return true; };
  tolerate([&] { read_torch_state_dicts(blob, any, any); });
  tolerate([&] { locate_torch_tensor(*blob, 0, blob->size(), DType::kF32, {2, 3}); });
}

}  // namespace reloom::fuzz
