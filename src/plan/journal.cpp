#include "plan/journal.h"

#include <array>
#include <cmath>
#include <fstream>

#include "base/checked.h"
#include "base/text.h"
#include "containers/bytes.h"

namespace reloom {
namespace {

constexpr std::string_view kTasks = ".tasks";
constexpr std::string_view kDone = ".done";
constexpr char kCounts = '\0';
constexpr size_t kWord = 8;
constexpr int64_t kLargestJournal = 8 * kGiB;

void put(std::string& out, std::uint64_t number) { append_little_endian(out, number, kWord); }

void put(std::string& out, std::string_view bytes) {
  put(out, bytes.size());
  out += bytes;
}

std::string_view take_bytes(ByteReader& in) { return in.take(in.number(kWord)); }

// Each line is a name and four sums. Counts against a release take a second line, under a name
// that no tensor has.
void put(std::string& out, const Losses& losses) {
  std::vector<std::pair<std::string, std::array<double, 4>>> lines;
  for (const auto& [kind, outcome] : losses.by_kind) {
    const auto& [loss, survival, blocks, kept, rescaled] = outcome;
    lines.push_back({kind, {loss.values, loss.errors, survival.update, survival.left}});
    if (blocks == 0 && rescaled == 0) continue;
    lines.push_back({kCounts + kind,
                     {static_cast<double>(blocks), static_cast<double>(kept),
                      static_cast<double>(rescaled), 0}});
  }
  put(out, lines.size());
  for (const auto& [name, sums] : lines) {
    put(out, name);
    for (const double sum : sums) put(out, std::bit_cast<std::uint64_t>(sum));
  }
}

Losses take_losses(ByteReader& in) {
  Losses losses;
  for (auto count = in.number(kWord); count > 0; --count) {
    const std::string name(take_bytes(in));
    std::array<double, 4> sums{};
    for (double& sum : sums) sum = std::bit_cast<double>(in.number(kWord));
    if (name.starts_with(kCounts)) {
      losses.by_kind[name.substr(1)].add(
          {{}, {}, std::llround(sums[0]), std::llround(sums[1]), std::llround(sums[2])});
    } else {
      losses.by_kind[name].add({{sums[0], sums[1]}, {sums[2], sums[3]}});
    }
  }
  return losses;
}

void put(std::string& out, const TaskRecord& record) {
  put(out, record.task);
  put(out, record.crcs.size());
  for (const std::uint32_t crc : record.crcs) put(out, crc);
  put(out, record.leftovers.size());
  for (const auto& [offset, bytes] : record.leftovers) {
    put(out, offset);
    put(out, bytes);
  }
  put(out, record.losses);
}

TaskRecord take_record(ByteReader& in) {
  TaskRecord record;
  record.task = in.number(kWord);
  for (auto count = in.number(kWord); count > 0; --count) {
    record.crcs.push_back(static_cast<std::uint32_t>(in.number(kWord)));
  }
  for (auto count = in.number(kWord); count > 0; --count) {
    record.leftovers.push_back(
        {static_cast<int64_t>(in.number(kWord)), std::string(take_bytes(in))});
  }
  record.losses = take_losses(in);
  return record;
}

std::string boot_id(const std::string& otherwise) {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? otherwise : id;
}

}  // namespace

Journal::Journal(fs::path folder, std::string run, bool flushed)
    : folder_(std::move(folder)), run_(std::move(run)), boot_(flushed ? "" : boot_id(run_)) {
  for (const std::string& name : list_folder(folder_)) {
    if (const auto file = parse_count(name.substr(0, name.find('.')))) names_[*file][name] = 0;
  }
}

std::vector<std::string> Journal::entries(size_t file, std::string_view suffix) const {
  std::vector<std::string> found;
  const auto names = names_.find(file);
  if (names == names_.end()) return found;
  for (const auto& [name, written] : names->second) {
    if (!name.ends_with(suffix) || !is_file(folder_ / name)) continue;
    const std::string bytes = read_file(folder_ / name, kLargestJournal);
    for (ByteReader in(bytes, "the journal"); in.rest().size() >= 2 * kWord;) {
      const std::uint64_t crc = in.number(kWord);
      const std::uint64_t size = in.number(kWord);
      if (size == 0 || size > in.rest().size() || crc32_of(in.rest().substr(0, size)) != crc) break;
      ByteReader entry(in.take(size), "the journal");
      const std::string_view boot = take_bytes(entry);
      if (boot.empty() || boot == boot_) found.emplace_back(entry.rest());
    }
  }
  return found;
}

std::optional<Losses> Journal::finished(size_t file) const {
  const std::vector<std::string> found = entries(file, kDone);
  if (found.empty()) return std::nullopt;
  ByteReader in(found.front(), "the journal");
  return take_losses(in);
}

std::vector<TaskRecord> Journal::records(size_t file, std::uint32_t cut) const {
  std::vector<TaskRecord> records;
  for (const std::string& entry : entries(file, kTasks)) {
    ByteReader in(entry, "the journal");
    if (in.number(kWord) != cut) continue;
    while (!in.rest().empty()) records.push_back(take_record(in));
  }
  return records;
}

void Journal::append(size_t file, std::string_view suffix, const std::string& content, bool flush) {
  std::string entry;
  put(entry, boot_);
  entry += content;
  std::string bytes;
  put(bytes, crc32_of(entry));
  put(bytes, entry);
  const std::string name = fmt::format("{}.{}{}", file, run_, suffix);
  int64_t& written = names_[file][name];
  File journal = File::open_or_create(folder_ / name);
  journal.write(written, std::as_bytes(std::span(bytes)));
  if (flush) journal.flush();
  journal.close();
  written += std::ssize(bytes);
  has_grown_ = true;
}

void Journal::add(size_t file, std::uint32_t cut, std::span<const TaskRecord* const> records) {
  std::string content;
  put(content, cut);
  for (const TaskRecord* record : records) put(content, *record);
  // If this is lost, the tasks only run again.
  append(file, kTasks, content, false);
}

void Journal::finish(size_t file, const Losses& losses) {
  std::string content;
  put(content, losses);
  append(file, kDone, content, boot_.empty());
  remove(file, kTasks);
}

void Journal::remove(size_t file, std::string_view suffix) {
  std::erase_if(names_[file], [&](const auto& entry) {
    if (entry.first.ends_with(suffix)) remove_file(folder_ / entry.first);
    return entry.first.ends_with(suffix);
  });
}

void Journal::forget(size_t file) {
  if (!names_.contains(file)) return;
  remove(file, "");
  // Or a crash could bring the entries back, beside a new file that lacks their bytes.
  flush_folder(folder_);
}

}  // namespace reloom
