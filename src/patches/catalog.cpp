#include "patches/catalog.h"

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>
#include <utility>

#include "containers/bytes.h"

namespace reloom {
namespace {

// Far past any model, and low enough that no sum of sizes overflows.
constexpr std::uint64_t kLargestSeries = std::uint64_t{1} << 48;

void append_text(std::string& out, std::string_view text) {
  if (text.size() > UINT16_MAX) {
    fail("a patch cannot hold the name {}..., which is over 65,535 bytes", text.substr(0, 60));
  }
  append_little_endian(out, text.size(), 2);
  out += text;
}

std::string take_text(ByteReader& reader) { return std::string(reader.take(reader.number(2))); }

Series take_series(ByteReader& reader) {
  Series series;
  const std::uint64_t kind = reader.number(1);
  const std::uint64_t mtp = reader.number(1);
  series.plane = static_cast<int64_t>(reader.number(1));
  const std::uint64_t width = reader.number(1);
  series.expert = static_cast<int64_t>(reader.number(4));
  series.page = static_cast<int64_t>(reader.number(4));
  const std::uint64_t bytes = reader.number(8);
  series.name = take_text(reader);
  series.shape = take_text(reader);
  series.form = take_text(reader);
  series.kind = static_cast<Series::Kind>(kind);
  series.mtp = mtp != 0;
  series.width = static_cast<int64_t>(width);
  series.bytes = static_cast<int64_t>(bytes);
  if (series.kind > Series::Kind::kCalibration || mtp > 1 || width > 8 ||
      !std::has_single_bit(width) || bytes == 0 || bytes > kLargestSeries || bytes % width != 0 ||
      series.page == 0 || series.page > Catalog::kLargestPage || series.page % series.width != 0) {
    fail("its record of {} is malformed", series.name);
  }
  return series;
}

}  // namespace

std::string Series::record() const {
  std::string out;
  append_little_endian(out, static_cast<std::uint64_t>(kind), 1);
  append_little_endian(out, mtp ? 1 : 0, 1);
  append_little_endian(out, plane, 1);
  append_little_endian(out, width, 1);
  append_little_endian(out, expert, 4);
  append_little_endian(out, page, 4);
  append_little_endian(out, bytes, 8);
  for (const std::string* text : {&name, &shape, &form}) append_text(out, *text);
  return out;
}

Catalog Catalog::parse(std::string_view bytes) {
  ByteReader reader(bytes, "its catalog");
  Catalog catalog;
  catalog.carried = reader.number(1) != 0;
  catalog.model_type = take_text(reader);
  std::set<std::tuple<Series::Kind, std::string, int64_t, int64_t>> seen;
  while (!reader.rest().empty()) {
    const Series& series = catalog.series.emplace_back(take_series(reader));
    if (!seen.emplace(series.kind, series.name, series.expert, series.plane).second) {
      fail("it lists {} twice", series.name);
    }
  }
  return catalog;
}

std::string Catalog::bytes() const {
  std::string out;
  append_little_endian(out, carried ? 1 : 0, 1);
  append_text(out, model_type);
  for (const Series& each : series) out += each.record();
  return out;
}

std::vector<int64_t> Catalog::first_pages() const {
  std::vector<int64_t> firsts = {0};
  for (const Series& each : series) firsts.push_back(checked_add(firsts.back(), each.pages()));
  return firsts;
}

bool Catalog::is_quantized() const { return std::ranges::any_of(series, &Series::is_coded); }

}  // namespace reloom
