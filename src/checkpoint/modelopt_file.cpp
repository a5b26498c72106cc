#include "checkpoint/modelopt_file.h"

#include "base/json.h"
#include "checkpoint/folder.h"
#include "codecs/dialects/modelopt_settings.h"
#include "codecs/registry.h"
#include "models/carried.h"

namespace reloom {
namespace {

// Null unless they are ModelOpt's, and Reloom decodes them.
Json decodable_file(const Json& settings) {
  const Json file = modelopt_file(settings);
  return !file.is_null() && is_known_quantization({{"quantization_config", settings}}) ? file
                                                                                       : Json();
}

}  // namespace

void adopt_modelopt_file(const fs::path& folder, Json& config) {
  const fs::path path = folder / kModelOptFile;
  if (declares_quantization(config) || !is_present(path)) return;
  const Json stated = read_json_object(path);
  in_context(path.string(), [&] {
    if (const Json file = decodable_file(stated); !file.is_null()) {
      config["quantization_config"] = modelopt_config(file);
    }
  });
}

std::optional<std::string> modelopt_file_text(const Json& config) {
  const Json* settings = find_value(config, "quantization_config");
  if (settings == nullptr) settings = find_value(text_config(config), "quantization_config");
  const Json file = settings != nullptr ? decodable_file(*settings) : Json();
  return file.is_null() ? std::nullopt : std::optional(json_text(file));
}

}  // namespace reloom
