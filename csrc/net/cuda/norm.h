// A layer norm's passes over a tile in shared memory.
#pragma once

#include "net/activation.h"
#include "net/cuda/layout.h"
#include "net/norm.h"

namespace pyacrl {

inline constexpr int kNormSlices = 4;                  // threads that share one sample's sum
inline constexpr int kNormRows = 2 * kNormSlices + 2;  // for two sums' slices, and their means

template <bool kTf32>
struct NormPass {
  const Tile<kTf32> tile;
  const GpuTower& tower;
  const GpuLayer& layer;

  // Leaves each sample's mean of term(sum, row, sample) in means(sum), for one sum or two.
  template <class Term>
  PYACRL_HD void take_means(int sums, const Term& term) const {
    tile.each(sums * kNormSlices, [&](int slice, int n) {
      float sum = 0;
      for (int m = slice % kNormSlices; m < layer.norm.width; m += kNormSlices)
        sum += term(slice / kNormSlices, m, n);
      tile.row(tower.norm_sums + slice)[n] = sum;
    });
    tile.each(sums, [&](int which, int n) {
      float sum = 0;
      for (int slice = 0; slice < kNormSlices; ++slice)
        sum += tile.row(tower.norm_sums + which * kNormSlices + slice)[n];
      means(which)[n] = sum / float(layer.norm.width);
    });
  }
  PYACRL_HD float* means(int which) const {
    return tile.row(tower.norm_sums + 2 * kNormSlices + which);
  }
  PYACRL_HD float& normed(int m, int n) const { return tile.row(layer.y + m)[n]; }
  PYACRL_HD float& output(int m, int n) const { return tile.row(layer.norm.y + m)[n]; }

  PYACRL_HD void forward() const {
    const GpuNorm& norm = layer.norm;
    const float *gain = tile.network.packed + norm.gain, *shift = gain + layer.outputs;
    float* scales = tile.row(norm.scales);
    take_means(1, [&](int, int m, int n) { return normed(m, n); });
    tile.each(norm.width, [&](int m, int n) { normed(m, n) -= means(0)[n]; });
    take_means(1, [&](int, int m, int n) { return normed(m, n) * normed(m, n); });
    tile.each(1, [&](int, int n) { scales[n] = norm_scale(means(0)[n]); });
    tile.each(layer.outputs, [&](int m, int n) {
      const float x = (normed(m, n) *= scales[n]) * gain[m] + shift[m];
      visit_activation(tile.network.activation, [&](auto kind) {
        activate<decltype(kind), kTf32>(x, &output(m, n), tile.row(layer.kept + m) + n);
      });
    });
  }

  // From the gradient before the activation, in the outputs' place, to that of the inputs in
  // theirs.
  PYACRL_HD void backward(float* partial, bool first) const {
    const GpuNorm& norm = layer.norm;
    const float *gain = tile.network.packed + norm.gain, *scales = tile.row(norm.scales);
    const int samples = tile.network.tile.samples;
    tile.block.each(norm.width, [&](int m) {
      float of_gain = 0, of_shift = 0;
      for (int k = 0; k < samples; ++k) {
        const int n = (k + m) % samples;  // so that neighbouring rows read different banks
        of_gain += output(m, n) * normed(m, n);
        of_shift += output(m, n);
      }
      float *gain_sum = partial + norm.gain_sums + m, *shift_sum = gain_sum + layer.outputs;
      *gain_sum = first ? of_gain : *gain_sum + of_gain;
      *shift_sum = first ? of_shift : *shift_sum + of_shift;
    });
    take_means(2, [&](int which, int m, int n) {
      return output(m, n) * gain[m] * (which ? normed(m, n) : 1);
    });
    tile.each(norm.width, [&](int m, int n) {
      normed(m, n) =
          norm_gradient(output(m, n) * gain[m], normed(m, n), scales[n], means(0)[n], means(1)[n]);
    });
  }
};

}  // namespace pyacrl
