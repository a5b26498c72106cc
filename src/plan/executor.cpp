#include "plan/executor.h"

#include <condition_variable>
#include <map>

#include "base/crc32.h"
#include "base/file_writer.h"
#include "base/team.h"
#include "plan/encoder.h"

namespace reloom {
namespace {

// So that the cores have work while other tasks wait for the disk.
constexpr int kWaitingWriters = 2;
// From here up, buffers start on a page.
constexpr int64_t kPageAlignedSize = 256 * kKiB;

// Less is not worth a thread.
constexpr int64_t kLeastBand = 256 * kKiB;

// One output file, open from its first task to its last.
class OpenFile {
 public:
  void add_task() { ++tasks_left_; }

  FileWriter& writer(const PlannedFile& plan, const fs::path& folder, bool flush) {
    const std::scoped_lock lock(mutex_);
    if (!writer_) writer_ = std::make_unique<FileWriter>(folder / plan.path, plan.size(), flush);
    return *writer_;
  }

  // For a band that is only part of its record.
  void note_crc(const Band& band, std::uint32_t crc) {
    const std::scoped_lock lock(mutex_);
    crcs_[band.offset] = {&band, crc};
  }

  void task_done(const PlannedFile& plan) {
    if (--tasks_left_ > 0) return;
    std::uint32_t record_crc = 0;
    for (const auto& [offset, entry] : crcs_) {
      const auto& [band, crc] = entry;
      record_crc = band->is_first() ? crc : crc32_join(record_crc, crc, band->size);
      if (!band->is_last()) continue;
      const std::string tail = band->segment->frame->tail_with(record_crc);
      writer_->write_last(offset + band->size, std::as_bytes(std::span(tail)));
    }
    writer_->write_last(0, std::as_bytes(std::span(plan.header)));
    writer_->finish();
    writer_.reset();
    crcs_.clear();
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<FileWriter> writer_;
  std::map<int64_t, std::pair<const Band*, std::uint32_t>> crcs_;
  std::atomic<size_t> tasks_left_ = 0;
};

// Adds the band's requests, unless it is a copy, which is made at once.
void request(const OutputTensor& tensor, const Box& band, std::byte* out, Worker& worker) {
  if (tensor.verbatim == nullptr) return tensor.request(band, out, worker.requests);
  tensor.verbatim->blob->read(tensor.verbatim->offset + tensor.offset_of(band),
                              {out, static_cast<size_t>(tensor.bytes(band.shape))});
}

// The scales that a task's encoding made, which lie elsewhere in its file.
class ScaleRuns {
 public:
  void encode(const Task& task, std::byte* data, Encoder& encoder, Losses& losses) {
    runs_.clear();
    int64_t used = 0;
    for (const Band& band : task.bands) {
      if (!band.segment->tensor->encodes) continue;
      const OutputTensor scales = band.segment->tensor->scales();
      Run run{&band, band.segment->scales_offset + scales.offset_of(band.box), used,
              scales.bytes(band.box.shape)};
      const int64_t page = FileWriter::alignment();
      if (run.size >= page) run.start = round_up(used, page) + run.offset % page;
      used = run.start + run.size;
      runs_.push_back(run);
    }
    if (runs_.empty()) return;
    data_ = buffer_.reserve(std::max(used, kPageAlignedSize));
    for (const auto& [band, offset, start, size] : runs_) {
      encoder.encode(*band->segment->tensor, band->box, data + (band->offset - task.begin()),
                     data_ + start, &losses);
    }
  }

  void write(FileWriter& writer) const {
    for (const Run& run : runs_)
      writer.write(run.offset, {data_ + run.start, static_cast<size_t>(run.size)});
  }

 private:
  struct Run {
    const Band* band;
    int64_t offset;  // In the file.
    int64_t start;   // In the buffer.
    int64_t size;
  };

  std::vector<Run> runs_;
  Buffer buffer_;
  std::byte* data_ = nullptr;
};

std::vector<Encoder> make_encoders(int count, CheckedReader& reader, CheckedReader* base) {
  std::vector<Encoder> encoders;
  encoders.reserve(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) encoders.emplace_back(reader, base);
  return encoders;
}

void build(const Task& task, std::byte* data, Worker& worker, OpenFile& file) {
  const auto at = [&, begin = task.begin()](int64_t offset) { return data + (offset - begin); };
  const auto put = [&](int64_t offset, const std::string& bytes) {
    std::ranges::copy(std::as_bytes(std::span(bytes)), at(offset));
  };
  worker.requests.clear();
  for (const Band& band : task.bands) {
    const OutputTensor& tensor = *band.segment->tensor;
    if (!tensor.encodes) request(tensor, band.box, at(band.offset), worker);
  }
  worker.gatherer.gather(worker.requests);

  for (const Band& band : task.bands) {
    const Frame* frame = band.segment->frame.get();
    if (frame == nullptr) continue;
    const std::uint32_t crc = crc32({at(band.offset), static_cast<size_t>(band.size)});
    if (band.is_first()) put(band.begin(), frame->head);
    if (band.is_last()) put(band.offset + band.size, frame->tail_with(crc));
    if (!band.is_first() || !band.is_last()) file.note_crc(band, crc);
  }
}

// A lock that `count` threads can hold at once. std::counting_semaphore can miss a wake-up in the
// libstdc++ versions that we support.
class Cores {
 public:
  explicit Cores(int count) : free_(count) {}

  void lock() {
    std::unique_lock guard(mutex_);
    released_.wait(guard, [&] { return free_ > 0; });
    --free_;
  }
  void unlock() {
    const std::scoped_lock guard(mutex_);
    ++free_;
    released_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  int free_;
};

}  // namespace

Losses write_planned_files(CheckedReader& reader, std::span<const PlannedFile> files,
                           std::span<const Task> tasks, const fs::path& folder, bool flush,
                           Runner& runner, CheckedReader* base) {
  std::vector<OpenFile> open_files(files.size());
  int64_t largest = kPageAlignedSize;
  int64_t scratch = Gatherer::kScratch;
  for (const Task& task : tasks) {
    open_files[task.file].add_task();
    largest = std::max(largest, task.end() - task.begin() + FileWriter::alignment());
    runner.expect(task.end() - task.begin());
    for (const Band& band : task.bands) {
      if (band.segment->tensor->encodes) scratch = Gatherer::kScratch + Encoder::kScratch;
    }
  }
  const int count = runner.workers_for(largest + scratch, kWaitingWriters);
  std::vector<Worker> workers = make_workers(count, reader);
  std::vector<Encoder> encoders = make_encoders(count, reader, base);
  std::vector<Losses> losses(workers.size());
  std::vector<ScaleRuns> scales(workers.size());
  Cores cores(runner.threads());

  runner.for_each(tasks.size(), count, [&](size_t index, size_t worker) {
    const Task& task = tasks[index];
    const int64_t size = task.end() - task.begin();
    OpenFile& file = open_files[task.file];
    std::byte* data =
        workers[worker].buffer.reserve(largest) + task.begin() % FileWriter::alignment();
    {
      const std::scoped_lock turn(cores);
      scales[worker].encode(task, data, encoders[worker], losses[worker]);
      build(task, data, workers[worker], file);
    }
    FileWriter& writer = file.writer(files[task.file], folder, flush);
    writer.write(task.begin(), {data, static_cast<size_t>(size)});
    scales[worker].write(writer);
    file.task_done(files[task.file]);
    runner.advance(size);
  });
  reader.settle();
  Losses all;
  for (const Losses& some : losses) all.add(some);
  return all;
}

void read_tensor(CheckedReader& reader, const OutputTensor& tensor, std::byte* out, Runner& runner,
                 std::byte* scales) {
  const Box whole = Box::whole(tensor.stored->shape);
  int count = runner.workers_for(tensor.encodes ? Encoder::kScratch : Gatherer::kScratch);
  int64_t limit = BandLimits(runner.memory()).for_box(tensor, whole);
  // A small tensor is shared out too, unless each band would then read all of it.
  if (!tensor.transposes) {
    limit = std::min(limit, std::max(tensor.bytes(whole.shape) / count / 4, kLeastBand));
  }
  const std::vector<Box> bands = cut_into_bands(tensor, whole, limit);
  count = std::min(count, static_cast<int>(bands.size()));
  std::vector<Worker> workers = make_workers(count, reader);
  std::vector<Encoder> encoders = make_encoders(tensor.encodes ? count : 0, reader, nullptr);
  Team(runner, count).for_each(bands.size(), [&](size_t index, size_t number) {
    const Box& band = bands[index];
    std::byte* to = out + tensor.offset_of(band);
    if (tensor.encodes)
      return encoders[number].encode(tensor, band, to, scales + tensor.scales().offset_of(band),
                                     nullptr);
    Worker& worker = workers[number];
    worker.requests.clear();
    request(tensor, band, to, worker);
    worker.gatherer.gather(worker.requests);
  });
  reader.settle();
}

}  // namespace reloom
