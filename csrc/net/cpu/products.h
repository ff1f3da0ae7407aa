// Dense float32 kernels over rows that are padded to whole vectors.
//
// A general GEMM repacks its operands on every call, which dominates at these sizes. Here weights
// are packed once per optimiser step and activations are never packed.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "pyacrl/lanes.h"

namespace pyacrl {

using Floats = Vector<float>;
inline constexpr int kFloats = kLanes<Floats>;

// The row length for `width` values. Multiples of 512 bytes would crowd into a few cache sets.
constexpr Index padded(Index width) {
  const Index whole = round_up(width, kFloats);
  return whole % 128 == 0 ? whole + 16 : whole;
}

template <class T>
struct Rows {
  T* data;
  Index stride;
  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row) const { return {(*this)[row], stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// Addresses that will be read soon. Products ask for a few at a time, so that cache misses pass
// behind their arithmetic.
struct Lookahead {
  const void* const* next = nullptr;
  const void* const* end = nullptr;

  void advance() {
    for (int i = 0; i < 6 && next != end; ++i) __builtin_prefetch(*next++, 0, 2);
  }
};

// c = start + a * b. `a` may have any strides. A `start` with stride 0 is a bias; null is zero.
struct Product {
  const float* a;
  Index a_row, a_depth;
  Rows<const float> b, start;
  Rows<float> c;
  Index depth;
  Lookahead* lookahead;
};

// The largest block whose sums stay in registers: AVX-512 and NEON have 32 of them, others 16.
inline constexpr int kBlockRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kBlockVectors = 4;
#else
inline constexpr int kBlockVectors = 2;
#endif

template <int kRows, int kVectors>
void multiply_blocks(const Product& product, Index row, Index blocks, Index column) {
  const Product p = product;
  for (; blocks > 0; --blocks, row += kRows) {
    p.lookahead->advance();
    Floats sums[kRows][kVectors];
    PYACRL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      PYACRL_UNROLL
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] =
            p.start.data ? load<Floats>(p.start[row + i] + column + j * kFloats) : Floats(0);
    }
    const float *a = p.a + row * p.a_row, *b = p.b.data + column;
    Index remaining = p.depth;
    do {
      Floats b_row[kVectors];
      PYACRL_UNROLL
      for (int j = 0; j < kVectors; ++j) b_row[j] = load<Floats>(b + j * kFloats);
      PYACRL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats factor(a[i * p.a_row]);
        PYACRL_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] = xsimd::fma(factor, b_row[j], sums[i][j]);
      }
      a += p.a_depth;
      b += p.b.stride;
    } while (--remaining);
    PYACRL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      PYACRL_UNROLL
      for (int j = 0; j < kVectors; ++j) store(p.c[row + i] + column + j * kFloats, sums[i][j]);
    }
  }
}

inline void multiply(const Product& product, Index rows, Index columns) {
  static constexpr auto kKernels = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{&multiply_blocks<kShape / kBlockVectors + 1, kShape % kBlockVectors + 1>...};
  }(std::make_integer_sequence<int, kBlockRows * kBlockVectors>());

  // A remainder of one or two rows would wait on its own sums, so it shares the last full block.
  Index full = rows / kBlockRows, rest = rows % kBlockRows, rests = rest > 0;
  if (full > 0 && rest == 2) --full, rest = (kBlockRows + 2) / 2, rests = 2;
  Index vectors = ceil_div(columns, kFloats), column = 0;
  for (Index panels = ceil_div(vectors, kBlockVectors); panels > 0; --panels) {
    const Index width = panels == 1 ? vectors : ceil_div(vectors, panels);
    const auto kernel = [&](Index height) {
      return kKernels[(height - 1) * kBlockVectors + width - 1];
    };
    if (full > 0) kernel(kBlockRows)(product, 0, full, column);
    if (rest > 0) kernel(rest)(product, full * kBlockRows, rests, column);
    vectors -= width;
    column += width * kFloats;
  }
}

// Lanes kFirst, kFirst + 1, ... of `a` and `b` in turn.
template <std::uint32_t kFirst>
PYACRL_HD Floats interleave(Floats a, Floats b) {
  return [&]<std::uint32_t... kLane>(std::integer_sequence<std::uint32_t, kLane...>) {
    using Lanes = xsimd::batch_constant<std::uint32_t, Floats::arch_type,
                                        (kFirst + kLane / 2 + kLane % 2 * kFloats)...>;
    return xsimd::shuffle(a, b, Lanes());
  }(std::make_integer_sequence<std::uint32_t, kFloats>());
}

// Lane i is the sum of vectors[i]'s lanes. xsimd 14's haddp gives these out of order on AVX-512.
template <int kCount = kFloats>
PYACRL_HD Floats sum_each(Floats* vectors) {
  constexpr int kHalf = kCount / 2;
  PYACRL_UNROLL
  for (int i = 0; i < kHalf; ++i)
    vectors[i] = interleave<0>(vectors[i], vectors[i + kHalf]) +
                 interleave<kFloats / 2>(vectors[i], vectors[i + kHalf]);
  if constexpr (kHalf > 1) return sum_each<kHalf>(vectors);
  return vectors[0];
}

// out[i] = bias + x[i] . weights, for `rows` rows rounded up to a vector. Heads are too narrow for
// `multiply`, and this also turns their outputs into the columns that the loss wants.
inline void dot_rows(Rows<const float> x, Index rows, const float* weights, Index width, float bias,
                     float* out) {
  for (Index first = 0; first < rows; first += kFloats) {
    Floats sums[kFloats];
    const Index count = least(kFloats, rows - first);
    if (count == kFloats) {
      PYACRL_UNROLL
      for (int i = 0; i < kFloats; ++i) sums[i] = Floats(0);
      for (Index k = 0; k < width; k += kFloats) {
        const Floats weight = load<Floats>(weights + k);
        PYACRL_UNROLL
        for (int i = 0; i < kFloats; ++i)
          sums[i] = xsimd::fma(load<Floats>(x[first + i] + k), weight, sums[i]);
      }
    } else {
      for (int i = 0; i < kFloats; ++i) {
        Floats sum(0);
        for (Index k = 0; i < count && k < width; k += kFloats)
          sum = xsimd::fma(load<Floats>(x[first + i] + k), load<Floats>(weights + k), sum);
        sums[i] = sum;
      }
    }
    store(out + first, sum_each(sums) + bias);
  }
}

// Both sides must be padded to whole vectors in both directions.
inline void transpose(Rows<const float> from, Index rows, Index columns, Rows<float> to) {
  for (Index row = 0; row < rows; row += kFloats) {
    for (Index column = 0; column < columns; column += kFloats) {
      Floats block[kFloats], mixed[kFloats];
      PYACRL_UNROLL
      for (int i = 0; i < kFloats; ++i) block[i] = load<Floats>(from[row + i] + column);
      PYACRL_UNROLL
      for (int round = 1; round < kFloats; round *= 2) {
        PYACRL_UNROLL
        for (int i = 0; i < kFloats / 2; ++i) {
          mixed[2 * i] = interleave<0>(block[i], block[i + kFloats / 2]);
          mixed[2 * i + 1] = interleave<kFloats / 2>(block[i], block[i + kFloats / 2]);
        }
        PYACRL_UNROLL
        for (int i = 0; i < kFloats; ++i) block[i] = mixed[i];
      }
      PYACRL_UNROLL
      for (int i = 0; i < kFloats; ++i) store(to[column + i] + row, block[i]);
    }
  }
}

// True in the first `count` lanes.
PYACRL_HD Mask<Floats> first_lanes(Index count) {
  alignas(64) static constexpr float kLane[16] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
  return load<Floats>(kLane) < Floats(float(count));
}

// Calls body(Floats or float, i) over [0, count): whole vectors, then the rest one at a time.
template <class Body>
PYACRL_HD void for_lanes(Index count, const Body& body) {
  Index i = 0;
  for (; i + kFloats <= count; i += kFloats) body(Floats(), i);
  for (; i < count; ++i) body(float(), i);
}

// For short runs, where a call of memcpy or a vector loop's tail would be most of the time.
PYACRL_HD void copy_floats(const float* from, Index count, float* to) {
  const auto in_runs_of = [&]<Index kRun>() {
    for (Index i = 0; i < count - kRun; i += kRun) std::memcpy(to + i, from + i, 4 * kRun);
    std::memcpy(to + count - kRun, from + count - kRun, 4 * kRun);  // may overlap the one before
  };
  if (count >= 16)
    in_runs_of.template operator()<16>();
  else if (count >= 4)
    in_runs_of.template operator()<4>();
  else
    to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
}

}  // namespace pyacrl
