#include "base/file_writer.h"

#include <unistd.h>

#include <algorithm>

#include "base/checked.h"

namespace reloom {

FileWriter::FileWriter(const fs::path& path, int64_t size, bool flush)
    : file_(File::create(path)), flush_(flush) {
  file_.reserve(size);
  if (size >= kMiB) direct_ = File::open_direct(path);
}

int64_t FileWriter::alignment() { return ::sysconf(_SC_PAGESIZE); }

void FileWriter::write(int64_t offset, std::span<const std::byte> bytes) {
  const int64_t begin = round_up(offset, alignment());
  const int64_t end = (offset + std::ssize(bytes)) / alignment() * alignment();
  if (direct_ && !direct_refused_) {
    if (begin >= end) return write_last(offset, bytes);
    const auto head = static_cast<size_t>(begin - offset);
    const auto pages = static_cast<size_t>(end - begin);
    if (direct_->try_write(begin, bytes.subspan(head, pages))) {
      write_last(offset, bytes.first(head));
      write_last(end, bytes.subspan(head + pages));
      return;
    }
    direct_refused_ = true;
  }
  file_.write(offset, bytes);
  // Keeps the disk busy now, and not only at the end.
  if (flush_) file_.start_flush(offset, std::ssize(bytes));
}

void FileWriter::write_last(int64_t offset, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  const std::scoped_lock lock(mutex_);
  last_.emplace_back(offset, std::vector(bytes.begin(), bytes.end()));
}

void FileWriter::finish() {
  if (direct_) direct_->close();
  for (const auto& [offset, bytes] : last_) file_.write(offset, bytes);
  if (flush_) file_.flush();
  file_.close();
}

}  // namespace reloom
