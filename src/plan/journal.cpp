#include "plan/journal.h"

#include <fstream>

#include "base/checked.h"
#include "base/text.h"
#include "containers/bytes.h"

namespace reloom {
namespace {

constexpr std::string_view kTasks = ".tasks";
constexpr std::string_view kDone = ".done";
constexpr size_t kWord = 8;
constexpr int64_t kLargestJournal = 8 * kGiB;

void put(std::string& out, std::uint64_t number) { append_little_endian(out, number, kWord); }

void put(std::string& out, std::string_view bytes) {
  put(out, bytes.size());
  out += bytes;
}

std::string_view take_bytes(ByteReader& in) { return in.take(in.number(kWord)); }

void put(std::string& out, const Losses& losses) {
  put(out, losses.by_kind.size());
  for (const auto& [kind, sums] : losses.by_kind) {
    put(out, kind);
    for (const double sum :
         {sums.loss.values, sums.loss.errors, sums.survival.update, sums.survival.left}) {
      put(out, std::bit_cast<std::uint64_t>(sum));
    }
  }
}

Losses take_losses(ByteReader& in) {
  const auto sum = [&] { return std::bit_cast<double>(in.number(kWord)); };
  Losses losses;
  for (auto count = in.number(kWord); count > 0; --count) {
    const std::string kind(take_bytes(in));
    losses.add(kind, {{sum(), sum()}, {sum(), sum()}});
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
