#include "base/file_writer.h"

#include <unistd.h>

#include "base/checked.h"

namespace reloom {

FileWriter::FileWriter(const fs::path& path, int64_t size, bool flush)
    : file_(File::open_or_create(path)), flush_(flush) {
  file_.reserve(size);
  if (size >= kMiB) direct_ = File::open_direct(path);
}

int64_t FileWriter::alignment() { return ::sysconf(_SC_PAGESIZE); }

void FileWriter::write(int64_t offset, std::span<const std::byte> bytes,
                       std::vector<Leftover>& leftovers) {
  const auto leave = [&](int64_t at, std::span<const std::byte> some) {
    if (!some.empty())
      leftovers.push_back({at, {reinterpret_cast<const char*>(some.data()), some.size()}});
  };
  const int64_t begin = round_up(offset, alignment());
  const int64_t end = (offset + std::ssize(bytes)) / alignment() * alignment();
  if (direct_ && !direct_refused_) {
    if (begin >= end) return leave(offset, bytes);
    const auto head = static_cast<size_t>(begin - offset);
    const auto pages = static_cast<size_t>(end - begin);
    if (direct_->try_write(begin, bytes.subspan(head, pages))) {
      leave(offset, bytes.first(head));
      leave(end, bytes.subspan(head + pages));
      return;
    }
    direct_refused_ = true;
  }
  file_.write(offset, bytes);
  // Keeps the disk busy now, and not only at the end.
  if (flush_) file_.start_flush(offset, std::ssize(bytes));
}

void FileWriter::flush() const {
  if (flush_) file_.flush();
}

void FileWriter::finish(std::span<const Leftover> leftovers) {
  if (direct_) direct_->close();
  for (const auto& [offset, bytes] : leftovers)
    file_.write(offset, std::as_bytes(std::span(bytes)));
  flush();
  file_.close();
}

}  // namespace reloom
