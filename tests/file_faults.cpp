// Preloaded into a process, this makes the calls on files under FAULTS_ROOT slow, or makes one of
// them fail.
//
//   FAULTS_DELAY  microseconds added to each call
//   FAULTS_AT     the number of the call that fails, from 1
//   FAULTS_ON     counts only the calls of this name, such as "rename"
//   FAULTS_KIND   kill     the process dies, and a write is left half done
//                 power    the same, and all that was not flushed is lost
//                 stop     the process is suspended
//                 eio      this call fails
//                 eio-on   this and all later calls fail
//                 enospc   from this call on, nothing can be created or written
//                 short    from this call on, reads and writes move only part of their bytes
//   FAULTS_LOG    a file that gets the number of calls and of bytes written, at the exit
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace {

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

struct Unflushed {
  ino_t inode;
  int descriptor;  // Our own, which outlives the program's.
  off_t offset;
  size_t size;
};

struct State {
  std::string_view root = setting("FAULTS_ROOT");
  std::string_view kind = setting("FAULTS_KIND");
  std::string_view on = setting("FAULTS_ON");
  long at = std::atol(setting("FAULTS_AT").data());
  long delay = std::atol(setting("FAULTS_DELAY").data());
  std::atomic<long> calls = 0;
  std::atomic<long> written = 0;
  std::mutex mutex;  // For "power": no write or flush overlaps the loss.
  std::vector<Unflushed> unflushed;
};

State& state() {
  static auto* const shared = new State;
  return *shared;
}

std::string link_of(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

std::string path_of(int descriptor) {
  std::array<char, 4096> path{};
  return ::readlink(link_of(descriptor).c_str(), path.data(), path.size() - 1) < 0 ? ""
                                                                                   : path.data();
}

ino_t inode_of(int descriptor) {
  struct stat status {};
  ::syscall(SYS_fstat, descriptor, &status);
  return status.st_ino;
}

[[noreturn]] void die() {
  state().mutex.lock();
  for (const auto& [inode, descriptor, offset, size] : state().unflushed) {
    ::syscall(SYS_pwrite64, descriptor, std::string(size, '\0').data(), size, offset);
  }
  ::kill(::getpid(), SIGKILL);
  std::abort();
}

enum class Fate { kUntouched, kPasses, kFails, kShort, kDies };

Fate fate_of(std::string_view call, std::string_view path, bool takes_space) {
  State& all = state();
  if (all.root.empty() || !path.starts_with(all.root)) return Fate::kUntouched;
  if (all.delay > 0) ::usleep(all.delay);
  if (!all.on.empty() && all.on != call) return Fate::kPasses;
  const long number = ++all.calls;
  if (all.at == 0 || number < all.at) return Fate::kPasses;
  if (all.kind == "kill" || all.kind == "power") return Fate::kDies;
  if (all.kind == "short") return Fate::kShort;
  if (all.kind == "stop" && number == all.at) ::raise(SIGSTOP);
  const bool full = all.kind == "enospc" && takes_space;
  if (!full && all.kind != "eio-on" && (all.kind != "eio" || number != all.at))
    return Fate::kPasses;
  errno = full ? ENOSPC : EIO;
  return Fate::kFails;
}

template <typename Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

template <typename... Args>
int pass(const char* call, std::string_view path, bool takes_space, Args... args) {
  const Fate fate = fate_of(call, path, takes_space);
  if (fate == Fate::kDies) die();
  return fate == Fate::kFails ? -1 : real<int(Args...)>(call)(args...);
}

// Whole pages where there are several, as a direct write would be cut.
size_t part_of(size_t size) { return size > 8192 ? size / 8192 * 4096 : (size + 1) / 2; }

[[gnu::destructor]] void write_log() {
  if (std::FILE* log = std::fopen(setting("FAULTS_LOG").data(), "w")) {
    std::fprintf(log, "%ld %ld", state().calls.load(), state().written.load());
    std::fclose(log);
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return pass("open", path, (flags & O_CREAT) != 0, path, flags, mode);
}

ssize_t pread(int file, void* data, size_t size, off_t offset) {
  const Fate fate = fate_of("pread", path_of(file), false);
  if (fate == Fate::kDies) die();
  if (fate == Fate::kFails) return -1;
  return ::syscall(SYS_pread64, file, data, fate == Fate::kShort ? part_of(size) : size, offset);
}

ssize_t pwrite(int file, const void* data, size_t size, off_t offset) {
  const Fate fate = fate_of("pwrite", path_of(file), true);
  if (fate == Fate::kFails) return -1;
  if (fate == Fate::kShort || fate == Fate::kDies) size = part_of(size);
  std::unique_lock lock(state().mutex, std::defer_lock);
  // The journal's own writes are spared: the worst case is that they outlive what they tell of.
  if (fate != Fate::kUntouched && state().kind == "power" && !path_of(file).ends_with(".tasks")) {
    lock.lock();
    const auto own =
        static_cast<int>(::syscall(SYS_openat, AT_FDCWD, link_of(file).c_str(), O_WRONLY));
    state().unflushed.push_back({inode_of(file), own, offset, size});
  }
  const ssize_t count = ::syscall(SYS_pwrite64, file, data, size, offset);
  if (lock) lock.unlock();
  if (fate == Fate::kDies) die();
  if (fate != Fate::kUntouched && count > 0) state().written += count;
  return count;
}

int fsync(int file) {
  const int result = pass("fsync", path_of(file), true, file);
  if (result != 0) return result;
  const std::scoped_lock lock(state().mutex);
  std::erase_if(state().unflushed, [inode = inode_of(file)](const Unflushed& write) {
    if (write.inode == inode) ::syscall(SYS_close, write.descriptor);
    return write.inode == inode;
  });
  return 0;
}

int close(int file) { return pass("close", path_of(file), false, file); }
int fstat(int file, struct stat* status) noexcept {
  return pass("fstat", path_of(file), false, file, status);
}
int stat(const char* path, struct stat* status) noexcept {
  return pass("stat", path, false, path, status);
}
int lstat(const char* path, struct stat* status) noexcept {
  return pass("lstat", path, false, path, status);
}
int fallocate(int file, int mode, off_t offset, off_t size) {
  return pass("fallocate", path_of(file), true, file, mode, offset, size);
}
int mkdir(const char* path, mode_t mode) noexcept { return pass("mkdir", path, true, path, mode); }
int rename(const char* from, const char* to) noexcept {
  return pass("rename", from, false, from, to);
}
int rmdir(const char* path) noexcept { return pass("rmdir", path, false, path); }
int unlink(const char* path) noexcept { return pass("unlink", path, false, path); }
int unlinkat(int folder, const char* name, int flags) noexcept {
  return pass("unlinkat", folder == AT_FDCWD ? name : path_of(folder), false, folder, name, flags);
}
int remove(const char* path) noexcept { return pass("remove", path, false, path); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
