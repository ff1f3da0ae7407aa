// NumPy's default generator, bit for bit, so that a seed gives Gymnasium's episodes.
#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

class Pcg64 {
 public:
  static constexpr int kWords = 4;  // state low, state high, increment low, increment high

  PYACRL_HD explicit Pcg64(std::uint64_t* words) : words_(words) {}

  // numpy.random.PCG64(SeedSequence(seed)) for a seed below 2^128.
  PYACRL_HD void seed(std::uint64_t low, std::uint64_t high) {
    Hash absorb{0x43b0d7e5, 0x931e8875};
    std::uint32_t pool[4];
    for (int i = 0; i < 4; ++i) pool[i] = absorb(std::uint32_t((i < 2 ? low : high) >> i % 2 * 32));
    for (int from = 0; from < 4; ++from)
      for (int to = 0; to < 4; ++to)
        if (from != to) pool[to] = fold(0xca01f9dd * pool[to] - 0x4973f715 * absorb(pool[from]));

    Hash emit{0x8b51f9dd, 0x58f38ded};
    std::uint64_t drawn[4] = {};
    for (int i = 0; i < 8; ++i) drawn[i / 2] |= std::uint64_t(emit(pool[i % 4])) << i % 2 * 32;

    const Wide increment = join(drawn[3], drawn[2]) << 1 | 1;
    put(2, increment);
    put(0, increment + join(drawn[1], drawn[0]));
    next();
  }

  PYACRL_HD std::uint64_t next() {
    const Wide multiplier = join(0x4385df649fccf645, 0x2360ed051fc65da4);
    put(0, join(words_[0], words_[1]) * multiplier + join(words_[2], words_[3]));
    const std::uint64_t folded = words_[0] ^ words_[1], turn = words_[1] >> 58;
    return folded >> turn | folded << ((64 - turn) & 63);
  }

  // In [0, 1), as Generator.random().
  PYACRL_HD double unit() { return double(std::int64_t(next() >> 11)) * 0x1p-53; }
  PYACRL_HD double uniform(double low, double high) { return low + (high - low) * unit(); }

 private:
  using Wide = __uint128_t;

  PYACRL_HD static std::uint32_t fold(std::uint32_t x) { return x ^ x >> 16; }
  struct Hash {
    std::uint32_t constant, multiplier;
    PYACRL_HD std::uint32_t operator()(std::uint32_t x) {
      x ^= constant;
      constant *= multiplier;
      return fold(x * constant);
    }
  };
  PYACRL_HD static Wide join(std::uint64_t low, std::uint64_t high) {
    return Wide(high) << 64 | low;
  }
  PYACRL_HD void put(int word, Wide value) {
    words_[word] = std::uint64_t(value);
    words_[word + 1] = std::uint64_t(value >> 64);
  }

  std::uint64_t* words_;
};

}  // namespace pyacrl
