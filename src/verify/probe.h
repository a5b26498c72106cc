#pragma once

#include <span>
#include <vector>

#include "source/gatherer.h"
#include "verify/misreading.h"

namespace reloom {

// Reads the same scattered elements from expert after expert, in the order that they are stored.
class Probe {
 public:
  Probe(const Source& source, std::span<const Element> elements);

  // In the order given. Values that are not finite come as 0.
  [[nodiscard]] std::vector<float> read(int64_t expert, Worker& worker) const;

 private:
  // A small region of one parameter, or of two that interleave, and the elements in it.
  struct Band {
    std::vector<Request> requests;
    std::vector<int64_t> starts;  // Of each request, in values.
    int64_t values = 0;
    std::vector<std::pair<size_t, int64_t>> picks;  // An element's number, and its place.
  };

  void add_band(const Source& source, std::span<const Element> elements,
                std::span<const size_t> numbers);

  size_t count_;
  std::vector<Band> bands_;
};

}  // namespace reloom
