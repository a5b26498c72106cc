// A config of Hugging Face, OpenAI or PEFT, or Megatron-Bridge's YAML, and all that follows from
// it.
#include "models/config.h"

#include "adapters/settings.h"
#include "codecs/dialects/modelopt_settings.h"
#include "harness.h"
#include "layouts/hf.h"
#include "layouts/hooked.h"
#include "layouts/megatron/launch.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/settings.h"
#include "layouts/mtp.h"
#include "layouts/openai.h"
#include "models/comparing.h"
#include "models/modules/attention.h"
#include "models/modules/moe.h"
#include "models/quantization.h"

namespace reloom::fuzz {
namespace {

void lay_out(const Settings& settings) {
  // Large models are slow, and add no paths.
  const Model model(settings);
  if (model.all_layers() * (1 + settings[kExperts] + settings[kHeads]) > 1000) return;
  tolerate([&] { check_layout(model, hf_layout(model)); });
  tolerate([&] { megatron_flags(model, {}); });
  tolerate([&] { megatron_layout(model, {}); });
  tolerate([&] { openai_config(model); });
  tolerate([&] {
    hooked_config(model);
    hooked_layout(model);
  });
}

void try_model(const Json& config) {
  const Settings settings = read_config(config);
  // What Reloom writes must mean what it read.
  const Json written = parse_json(json_text(write_config(settings, config)));
  try {
    if (!compare_settings(settings, read_config(written)).empty()) std::abort();
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
  tolerate([&] { read_codecs(config, *settings.family); });
  tolerate([&] {
    const Json file = modelopt_file(config.value("quantization_config", Json()));
    if (!file.is_null()) modelopt_config(file);
  });
  lay_out(with_declared_mtp(settings, config));
}

void try_adapter(const std::string& input) {
  put_file(scratch() / kAdapterConfigFile, input);
  const AdapterSettings settings = read_adapter_settings(scratch());
  const std::string module = "model.layers.10.self_attn.q_proj";
  settings.ranks(module);
  settings.alphas(module);
  (void)settings.targets.has_module({module});
  (void)settings.targets.has_parameter(module);
}

}  // namespace

void run(const std::string& input) {
  if (!input.starts_with('{')) {
    return tolerate([&] {
      const StatedSettings stated = settings_from_run_config(input, "run_config.yaml");
      lay_out(resolve_megatron_model({stated}, std::nullopt, Prefer::kNeither).settings);
    });
  }
  tolerate([&] {
    const Json config = parse_json(input);
    if (config.contains("peft_type")) return try_adapter(input);
    try_model(is_openai_config(config) ? hf_config_from_openai(config) : config);
  });
}

}  // namespace reloom::fuzz
