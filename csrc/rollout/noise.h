// Randomness as a pure function of a key and a position, so that any thread can draw any part of
// it.
#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

// The SplitMix64 stream that starts at `key`, read at `position`.
PYACRL_HD std::uint64_t random_bits(std::uint64_t key, Index position) {
  std::uint64_t x = key + (std::uint64_t(position) + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Actions use positions from 0 up; these lie below.
PYACRL_HD std::uint64_t next_rollout_key(std::uint64_t key) { return random_bits(key, -2); }
PYACRL_HD std::uint64_t epoch_key(std::uint64_t key, Index epoch) {
  return random_bits(key, -3 - epoch);
}

// Strictly between 0 and 1.
PYACRL_HD float open_unit(std::uint32_t bits) {
  return (float(std::int32_t(bits >> 9)) + 0.5f) * 0x1p-23f;
}

// A permutation of [0, count) that needs no memory: a Feistel network over the next power of two,
// applied again while the result is out of range.
class Shuffle {
 public:
  PYACRL_HD Shuffle(std::uint64_t key, Index count) : count_(std::uint32_t(count)) {
    int bits = 4;  // narrower halves mix badly
    while ((Index(1) << bits) < count) ++bits;
    low_bits_ = bits / 2;
    high_mask_ = (1u << (bits - low_bits_)) - 1;
    for (int round = 0; round < kRounds; ++round)
      keys_[round] = std::uint32_t(random_bits(key, round));
  }

  PYACRL_HD std::uint32_t operator()(std::uint32_t position) const { return settle(mix(position)); }

  PYACRL_HD std::uint32_t mix(std::uint32_t x) const {
    const std::uint32_t low_mask = (1u << low_bits_) - 1;
    std::uint32_t low = x & low_mask, high = x >> low_bits_;
    PYACRL_UNROLL
    for (int round = 0; round < kRounds; round += 2) {
      high = (high + hash(low + keys_[round])) & high_mask_;
      low = (low + hash(high + keys_[round + 1])) & low_mask;
    }
    return high << low_bits_ | low;
  }

  PYACRL_HD std::uint32_t settle(std::uint32_t x) const {
    while (x >= count_) x = mix(x);
    return x;
  }

 private:
  static constexpr int kRounds = 6;

  PYACRL_HD static std::uint32_t hash(std::uint32_t x) {
    x *= 0x9e3779b1;
    return (x ^ x >> 15) * 0x85ebca6b >> 16;
  }

  std::uint32_t count_, high_mask_, keys_[kRounds];
  int low_bits_;
};

}  // namespace pyacrl
