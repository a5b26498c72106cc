#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "reloom/options.h"

namespace reloom::python {

namespace nb = nanobind;

struct Resources {
  int threads = 0;
  std::int64_t max_memory = 0;
};

// Makes Error arrive in Python as reloom.Error.
void translate_errors();

// Runs `call` without the GIL. If a signal's handler raises, as Ctrl-C's does, the call is stopped
// and that exception goes on to the caller.
void run_released(const Resources& resources, const std::function<void(const RunOptions&)>& call);

// Python gives the bytes their type and shape, as it knows each framework's names for them.
using Bytes = nb::ndarray<nb::array_api, std::uint8_t, nb::ndim<1>>;

Bytes share_bytes(const std::shared_ptr<std::byte>& data, size_t size);

using Downloader = nb::typed<nb::callable, std::filesystem::path(std::string, std::string, bool)>;

// The result borrows `download`, and may be copied and called without the GIL.
Download wrap(const Downloader& download);

}  // namespace reloom::python
