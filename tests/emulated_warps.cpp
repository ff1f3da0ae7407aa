// Runs the device branch of csrc/net/cuda/products.h on the host: a thread for each lane of a warp,
// and the tensor-core instruction as the PTX manual lays it out. test_tensor_cores.py builds this.
#include <array>
#include <barrier>
#include <bit>
#include <thread>

#include "runtime/block.h"

namespace {

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
thread_local struct {
  int x;
} threadIdx;
std::barrier<> warp(32);

// Every lane's `own`, in the order of the lanes.
template <class T>
std::array<T, 32> from_all_lanes(const T& own) {
  static std::array<T, 32> posted;
  posted[threadIdx.x % 32] = own;
  warp.arrive_and_wait();
  const std::array<T, 32> all = posted;
  warp.arrive_and_wait();
  return all;
}

void m16n8k8(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const auto lanes = from_all_lanes(std::array{a[0], a[1], a[2], a[3], b[0], b[1]});
  const auto tf32 = [](unsigned bits) { return std::bit_cast<float>(bits & 0xffffe000); };
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int m = lane / 4 + i / 2 * 8, n = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k)
      c[i] +=
          tf32(lanes[m % 8 * 4 + k % 4][m / 8 + k / 4 * 2]) * tf32(lanes[n * 4 + k % 4][4 + k / 4]);
  }
}

template <class Body>
void on_every_thread(const Body& body) {
  std::vector<std::jthread> lanes;
  for (int lane = 0; lane < 32; ++lane)
    lanes.emplace_back([&, lane] {
      for (threadIdx.x = lane; threadIdx.x < pyacrl::kTeamThreads; threadIdx.x += 32) body();
    });
}

}  // namespace

#define __CUDA_ARCH__ 800
#define __device__
#define __forceinline__ inline
#define __float_as_uint std::bit_cast<unsigned>
#define __uint_as_float std::bit_cast<float>
#define __ldg(from) *(from)
#define __ldcg(from) *(from)
#define __stcg(to, value) *(to) = value
#define __shfl_xor_sync(all, own, flip) from_all_lanes(own)[threadIdx.x % 32 ^ flip]
#define make_float2 float2
#define asm(...) m16n8k8(c, a, b)
#include "net/cuda/products.h"

using namespace pyacrl;

// `packed` is room for the weights in their packed order.
extern "C" void forward(bool tf32, bool is_head, int samples, int outputs, int depth,
                        const float* weights, float* packed, const float* bias, const float* x,
                        float* y) {
  for (int i = 0; i < outputs * depth; ++i)
    packed[packed_index(i / depth, i % depth, depth)] = weights[i];
  const TileShape tile{samples, samples + 8};
  const auto finish = [&](int m, int n, float first, float second) {
    y[m * samples + n] += first, y[m * samples + n + 1] += second;
  };
  using Finish = decltype(finish);
  const auto apply =
      is_head ? tf32 ? apply_weights<true, 1, 2, Finish> : apply_weights<false, 1, 2, Finish>
      : tf32  ? apply_weights<true, 2, 4, Finish>
              : apply_weights<false, 2, 4, Finish>;
  on_every_thread([&] { apply(Block{}, tile, packed, bias, outputs, depth, x, finish); });
}

extern "C" void gradient(bool tf32, bool is_narrow, int samples, int outputs, int inputs,
                         bool first, const float* delta, const float* x, float* weight_sums,
                         float* bias_sums) {
  const auto add = is_narrow ? tf32 ? add_gradient<true, 1> : add_gradient<false, 1>
                   : tf32    ? add_gradient<true, 4>
                             : add_gradient<false, 4>;
  on_every_thread([&] {
    add(Block{}, {samples, samples + 8}, delta, outputs, x, inputs, weight_sums, bias_sums, first);
  });
}
