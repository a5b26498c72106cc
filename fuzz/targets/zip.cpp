// An archive as torch.save writes it.
#include "base/json.h"
#include "containers/torch_archive.h"
#include "containers/zip_reader.h"
#include "harness.h"

namespace reloom::fuzz {

void run(const std::string& input) {
  const BlobPtr blob = string_blob("archive", input);
  const auto any = [](std::string_view /*name*/) { return true; };
  tolerate([&] {
    const zip::Reader reader(*blob, 0, blob->size());
    (void)reader.read(reader.first_name(), kMiB);
  });
  tolerate([&] { read_torch_object(*blob, 0, blob->size()); });
  tolerate([&] { read_torch_state_dicts(blob, any, any); });
  tolerate([&] { locate_torch_tensor(*blob, 0, blob->size(), DType::kF32, {2, 3}); });
}

}  // namespace reloom::fuzz
