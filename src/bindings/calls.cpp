#include "bindings/calls.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include <chrono>
#include <exception>

#include "base/error.h"

namespace reloom::python {
namespace {

nb::object error_type() { return nb::module_::import_("reloom._error").attr("Error"); }

}  // namespace

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetString(error_type().ptr(), error.what());
    }
  });
}

void run_released(const Resources& resources, const std::function<void(const RunOptions&)>& call) {
  using Clock = std::chrono::steady_clock;
  // Taking the GIL can mean waiting for another thread, so it is done seldom.
  constexpr std::chrono::milliseconds kPollInterval(50);
  Clock::time_point next_poll = Clock::now() + kPollInterval;
  std::exception_ptr raised;

  RunOptions run{.threads = resources.threads, .max_memory = resources.max_memory};
  run.should_stop = [&] {
    if (!raised && Clock::now() >= next_poll) {
      const nb::gil_scoped_acquire acquired;
      if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nb::python_error());
      next_poll = Clock::now() + kPollInterval;
    }
    return raised != nullptr;
  };
  try {
    const nb::gil_scoped_release released;
    call(run);
  } catch (const Error&) {
    if (!raised) throw;
  }
  if (raised) std::rethrow_exception(raised);
}

Download wrap(const Downloader& download) {
  return [&download](const std::string& repository, const std::string& revision, bool weights) {
    const nb::gil_scoped_acquire acquired;
    try {
      return nb::cast<std::filesystem::path>(download(repository, revision, weights));
    } catch (const nb::python_error& error) {
      if (!error.matches(error_type())) throw;
      throw_error(nb::str(error.value()).c_str());
    }
  };
}

Bytes share_bytes(const std::shared_ptr<std::byte>& data, size_t size) {
  using Memory = std::shared_ptr<std::byte>;
  const nb::capsule owner(new Memory(data),
                          [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
  return {data.get(), {size}, owner};
}

}  // namespace reloom::python
