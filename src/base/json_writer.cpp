#include <rapidjson/prettywriter.h>
#include <rapidjson/stringbuffer.h>

#include "base/json.h"
#include "base/json_verbatim.h"

namespace reloom {
namespace {

// RapidJSON lays out, and nlohmann spells strings and numbers, as Python does: 1e-06, \u00e9.
template <typename Writer>
void write_value(const Json& value, Writer& writer) {
  if (value.is_object()) {
    writer.StartObject();
    for (const auto& [key, item] : value.get_ref<const Json::object_t&>()) {
      write_value(key, writer);
      write_value(item, writer);
    }
    writer.EndObject();
  } else if (value.is_array()) {
    writer.StartArray();
    for (const Json& item : value) write_value(item, writer);
    writer.EndArray();
  } else {
    const std::string text = value.is_binary()
                                 ? std::string(verbatim_text(value))
                                 : value.dump(-1, ' ', true, Json::error_handler_t::replace);
    writer.RawValue(text.data(), text.size(), rapidjson::kStringType);
  }
}

}  // namespace

std::string json_text(const Json& value) {
  rapidjson::StringBuffer text;
  rapidjson::PrettyWriter<rapidjson::StringBuffer> writer(text);
  writer.SetIndent(' ', 2);
  write_value(value, writer);
  text.Put('\n');
  return text.GetString();
}

std::string json_brief(const Json& value) {
  constexpr size_t kLongest = 200;
  rapidjson::StringBuffer text;
  rapidjson::Writer<rapidjson::StringBuffer> writer(text);
  write_value(value, writer);
  if (text.GetSize() <= kLongest) return text.GetString();
  return std::string(text.GetString(), kLongest) + "...";
}

}  // namespace reloom
