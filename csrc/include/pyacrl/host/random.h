// numpy.random.Generator, draw for draw: the distributions are NumPy's own, from libnpyrandom.
#pragma once

#include <stdexcept>

#include "numpy/random/bitgen.h"
#include "pyacrl/pcg64.h"

// NumPy's header for these would need Python's.
extern "C" {
double random_normal(bitgen_t*, double mean, double deviation);
double random_exponential(bitgen_t*, double scale);
std::int64_t random_poisson(bitgen_t*, double mean);
std::uint64_t random_bounded_uint64(bitgen_t*, std::uint64_t offset, std::uint64_t range,
                                    std::uint64_t mask, bool use_mask);
}

namespace pyacrl::host {

class Random {
 public:
  void seed(std::uint64_t low, std::uint64_t high) {
    stream().seed(low, high);
    has_half_ = half_ = 0;
  }

  // In [0, 1), as Generator.random().
  double unit() { return stream().unit(); }
  double uniform(double low, double high) { return stream().uniform(low, high); }
  // In [low, high).
  std::int64_t integers(std::int64_t low, std::int64_t high) {
    require(low < high, "integers() needs low < high");
    const std::uint64_t range = std::uint64_t(high) - std::uint64_t(low) - 1;
    return std::int64_t(draw(random_bounded_uint64, low, range, 0, false));
  }
  double normal(double mean = 0, double deviation = 1) {
    require(deviation >= 0, "normal() needs a deviation of 0 or more");
    return draw(random_normal, mean, deviation);
  }
  double exponential(double scale = 1) {
    require(scale >= 0, "exponential() needs a scale of 0 or more");
    return draw(random_exponential, scale);
  }
  std::int64_t poisson(double mean) {
    require(mean >= 0 && mean < 9e18, "poisson() needs a mean from 0 to 9e18");
    return draw(random_poisson, mean);
  }

 private:
  static void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
  }

  Pcg64 stream() { return Pcg64(words_); }

  // A word serves two small draws, its low half first.
  std::uint32_t next_half() {
    if ((has_half_ ^= 1) == 0) return half_;
    const std::uint64_t word = stream().next();
    half_ = std::uint32_t(word >> 32);
    return std::uint32_t(word);
  }

  template <class Result, class... Parameters>
  Result draw(Result (*distribution)(bitgen_t*, Parameters...), auto... arguments) {
    const auto word = [](void* self) { return static_cast<Random*>(self)->stream().next(); };
    bitgen_t bits{this, word, [](void* self) { return static_cast<Random*>(self)->next_half(); },
                  [](void* self) { return static_cast<Random*>(self)->unit(); }, word};
    return distribution(&bits, arguments...);
  }

  std::uint64_t words_[Pcg64::kWords];
  std::uint32_t has_half_, half_;
};

}  // namespace pyacrl::host
