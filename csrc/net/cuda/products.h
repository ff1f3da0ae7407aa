// The two matrix products of an MLP, on tensor cores. A tile in shared memory has one row per
// feature and one column per sample.
//
// Tensor cores read 10 bits of a float32's 23. For full precision each operand is split into that
// part and the rest, and three products are summed; the error is then about 1e-6.
#pragma once

#include "runtime/block.h"

namespace pyacrl {

struct TileShape {
  int samples;  // a multiple of 32
  int stride;   // samples + 8, which spreads each fragment over all of the banks
};

// Where element (m, k) of a weight matrix lies, so that a lane's fragment is one 16-byte load.
PYACRL_HD int packed_index(int m, int k, int depth) {
  return (m / 16 * (depth / 8) + k / 8) * 128 + (m % 8 * 4 + k % 4) * 4 + k % 8 / 4 * 2 +
         m % 16 / 8;
}

#ifdef __CUDA_ARCH__

inline constexpr int kWarps = kTeamThreads / 32;

template <bool kTf32, int kSize>
struct Fragment {
  unsigned high[kSize], low[kSize];

  __device__ void set(int i, float x) {
    high[i] = __float_as_uint(x) + (kTf32 ? 0x1000 : 0);  // the hardware truncates; this rounds
    if (!kTf32) low[i] = __float_as_uint(x - __uint_as_float(high[i] & 0xffffe000));
  }
};

__device__ __forceinline__ void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// One step of 8 along the depth. Each term sweeps all the sums, so that none waits on the last.
template <bool kTf32, int kMs, int kNs>
__device__ __forceinline__ void accumulate(float (&sums)[kMs][kNs][4],
                                           const Fragment<kTf32, 4> (&a)[kMs],
                                           const Fragment<kTf32, 2> (&b)[kNs]) {
  PYACRL_UNROLL
  for (int term = kTf32 ? 2 : 0; term < 3; ++term) {
    PYACRL_UNROLL
    for (int i = 0; i < kMs; ++i) {
      PYACRL_UNROLL
      for (int j = 0; j < kNs; ++j)
        mma(sums[i][j], term == 0 ? a[i].low : a[i].high, term == 1 ? b[j].low : b[j].high);
    }
  }
}

#endif

// Calls finish(m, n, y[m][n], y[m][n + 1]) over y = bias + weights * x. `weights` is packed
// [outputs, depth]; `bias` may be null. A warp takes 16 * kMs outputs by 8 * kNs samples at a time.
template <bool kTf32, int kMs, int kNs, class Finish>
PYACRL_HD void apply_weights(const Block& block, TileShape tile, const float* weights,
                             const float* bias, int outputs, int depth, const float* x,
                             const Finish& finish) {
#ifdef __CUDA_ARCH__
  const int lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
  int m = 0, n = threadIdx.x / 32 * 8 * kNs;
  for (;; n += kWarps * 8 * kNs) {
    for (; n >= tile.samples; n -= tile.samples) m += 16 * kMs;
    if (m >= outputs) break;
    float sums[kMs][kNs][4];
    PYACRL_UNROLL
    for (int i = 0; i < 2 * kMs; ++i) {
      const float start = bias ? __ldg(bias + m + 8 * i + group) : 0;
      PYACRL_UNROLL
      for (int j = 0; j < 2 * kNs; ++j) sums[i / 2][j / 2][i % 2 * 2 + j % 2] = start;
    }
    const float4* a_from = reinterpret_cast<const float4*>(weights + m * depth) + lane;
    const float* b_from = x + member * tile.stride + n + group;
#pragma unroll 4
    for (int k = 0; k < depth; k += 8, a_from += 32, b_from += 8 * tile.stride) {
      Fragment<kTf32, 4> a[kMs];
      Fragment<kTf32, 2> b[kNs];
      PYACRL_UNROLL
      for (int i = 0; i < kMs; ++i) {
        const float4 four = __ldg(a_from + i * 4 * depth);
        a[i].set(0, four.x), a[i].set(1, four.y), a[i].set(2, four.z), a[i].set(3, four.w);
      }
      PYACRL_UNROLL
      for (int j = 0; j < kNs; ++j)
        b[j].set(0, b_from[8 * j]), b[j].set(1, b_from[8 * j + 4 * tile.stride]);
      accumulate(sums, a, b);
    }
    PYACRL_UNROLL
    for (int i = 0; i < 2 * kMs; ++i) {
      PYACRL_UNROLL
      for (int j = 0; j < kNs; ++j)
        finish(m + 8 * i + group, n + 8 * j + 2 * member, sums[i / 2][j][i % 2 * 2],
               sums[i / 2][j][i % 2 * 2 + 1]);
    }
  }
#else
  for (int m = 0; m < outputs; ++m) {
    std::vector<float> y(tile.samples, bias ? bias[m] : 0);
    for (int k = 0; k < depth; ++k)
      for (int n = 0; n < tile.samples; ++n)
        y[n] += weights[packed_index(m, k, depth)] * x[k * tile.stride + n];
    for (int n = 0; n < tile.samples; n += 2) finish(m, n, y[n], y[n + 1]);
  }
#endif
  block.wait();
}

// Adds delta * x^T to `weight_sums` [outputs, inputs] and delta's row sums to `bias_sums`, or
// overwrites them for a block's first tile. A warp takes 16 outputs by 8 * kNs inputs at a time.
template <bool kTf32, int kNs>
PYACRL_HD void add_gradient(const Block& block, TileShape tile, const float* delta, int outputs,
                            const float* x, int inputs, float* weight_sums, float* bias_sums,
                            bool first) {
#ifdef __CUDA_ARCH__
  const int lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
  const auto pair_at = [](const float* from) { return *reinterpret_cast<const float2*>(from); };
  int m = 0, n = threadIdx.x / 32 * 8 * kNs;
  for (;; n += kWarps * 8 * kNs) {
    for (; n >= inputs; n -= inputs) m += 16;
    if (m >= outputs) break;
    // Earlier sums are fetched now and needed last. They pass by L1, which holds the weights.
    float2* to = reinterpret_cast<float2*>(weight_sums + (m + group) * inputs + n) + member;
    float2 before[2][kNs] = {};
    float bias[2] = {}, sums[2][1][kNs][4] = {};
    const bool owns_bias = n == 0 && member == 0;
    PYACRL_UNROLL
    for (int half = 0; half < 2 && !first; ++half) {
      PYACRL_UNROLL
      for (int j = 0; j < kNs; ++j) before[half][j] = __ldcg(to + half * 4 * inputs + 4 * j);
    }
    const float bias_before[2] = {owns_bias && !first ? __ldcg(bias_sums + m + group) : 0,
                                  owns_bias && !first ? __ldcg(bias_sums + m + group + 8) : 0};
    // The order of samples within a step is free, so each lane takes two neighbours in one load.
    const float* a_from = delta + (m + group) * tile.stride + 2 * member;
    const float* b_from = x + (n + group) * tile.stride + 2 * member;
    for (int start = 0; start < tile.samples; start += 32, a_from += 32, b_from += 32) {
      PYACRL_UNROLL
      for (int k = 0; k < 32; k += 8) {
        Fragment<kTf32, 4> a[1];
        Fragment<kTf32, 2> b[kNs];
        PYACRL_UNROLL
        for (int half = 0; half < 2; ++half) {
          const float2 two = pair_at(a_from + half * 8 * tile.stride + k);
          a[0].set(half, two.x), a[0].set(half + 2, two.y);
          bias[half] += two.x + two.y;
        }
        PYACRL_UNROLL
        for (int j = 0; j < kNs; ++j) {
          const float2 two = pair_at(b_from + j * 8 * tile.stride + k);
          b[j].set(0, two.x), b[j].set(1, two.y);
        }
        accumulate(sums[kNs == 1 ? k / 8 % 2 : 0], a, b);  // a lone sum would wait on itself
      }
    }
    PYACRL_UNROLL
    for (int half = 0; half < 2; ++half) {
      PYACRL_UNROLL
      for (int j = 0; j < kNs; ++j) {
        const float *even = sums[0][0][j] + 2 * half, *odd = sums[1][0][j] + 2 * half;
        __stcg(to + half * 4 * inputs + 4 * j, make_float2(before[half][j].x + even[0] + odd[0],
                                                           before[half][j].y + even[1] + odd[1]));
      }
      bias[half] += __shfl_xor_sync(~0u, bias[half], 1);
      bias[half] += __shfl_xor_sync(~0u, bias[half], 2);
      if (owns_bias) __stcg(bias_sums + m + group + 8 * half, bias_before[half] + bias[half]);
    }
  }
#else
  for (int m = 0; m < outputs; ++m) {
    for (int n = -1; n < inputs; ++n) {
      float& total = n < 0 ? bias_sums[m] : weight_sums[m * inputs + n];
      float sum = 0;
      for (int k = 0; k < tile.samples; ++k)
        sum += delta[m * tile.stride + k] * (n < 0 ? 1 : x[n * tile.stride + k]);
      total = first ? sum : total + sum;
    }
  }
#endif
  block.wait();
}

}  // namespace pyacrl
