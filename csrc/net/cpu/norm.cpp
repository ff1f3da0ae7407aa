// A layer norm's passes over a tile. Sums along rows are taken for a vector of rows at once.
#include "net/norm.h"

#include "net/activation.h"
#include "net/cpu/layer.h"

namespace pyacrl {
namespace {

class NormLayer final : public CpuLayer {
 public:
  NormLayer(Index width, Activation activation)
      : width_(width), whole_(round_up(width, kFloats)), activation_(activation) {}

  void allocate(Arena& arena) override { gain_ = arena.take(whole_), shift_ = arena.take(whole_); }

  void equip(LayerTile& tile, Arena& arena) const override {
    if (keeps_slope(activation_))
      tile.slope = {arena.take(kTileRows * tile.y.stride), tile.y.stride};
    tile.scales = arena.take(kTileRows);
  }

  Index partial_size() const override { return round_up(2 * whole_, 32); }
  Index multiplications() const override { return 8 * whole_; }

  void forward(const LayerTile& tile, Index rows) const override {
    visit_activation(activation_, [&]<class Kind>(Kind) { forward_with<Kind>(tile, rows); });
  }

  void backward(const LayerTile& tile, Index rows, float* partial, bool first_tile) const override {
    if (first_tile) std::fill_n(partial, 2 * whole_, 0.0f);
    visit_activation(activation_,
                     [&]<class Kind>(Kind) { backward_with<Kind>(tile, rows, partial); });
  }

  void pack(const Chunk& chunk) override {
    std::copy_n(chunk.weight.value, chunk.rows, gain_ + chunk.first_row);
    std::copy_n(chunk.bias.value, chunk.rows, shift_ + chunk.first_row);
  }

  double reduce(const Chunk& chunk, Rows<const float> partials, Index count) const override {
    return sum_partials(partials, count, chunk.first_row, chunk.rows, chunk.weight.gradient) +
           sum_partials(partials, count, whole_ + chunk.first_row, chunk.rows, chunk.bias.gradient);
  }

 private:
  // Lane i is the mean over k of term(i, k). A tile has room for whole vectors of rows.
  template <class Term>
  PYACRL_HD static Floats row_means(Index width, const Term& term) {
    Floats sums[kFloats];
    PYACRL_UNROLL
    for (int i = 0; i < kFloats; ++i) sums[i] = Floats(0);
    for (Index k = 0; k < width; k += kFloats) {
      PYACRL_UNROLL
      for (int i = 0; i < kFloats; ++i) sums[i] += term(i, k);
    }
    return sum_each(sums) * (1 / float(width));
  }

  template <class Kind>
  void forward_with(const LayerTile& tile, Index rows) const {
    const Index width = width_;
    const Rows<float> x = tile.x, y = tile.y, slope = tile.kept<Kind>();
    for (Index first = 0; first < rows; first += kFloats) {
      float means[kFloats], *scales = tile.scales + first;
      store(means,
            row_means(width, [&](int i, Index k) { return load<Floats>(x[first + i] + k); }));
      const auto centered = [&](int i, Index k) {
        return select(first_lanes(width - k), load<Floats>(x[first + i] + k) - means[i], Floats(0));
      };
      store(scales, norm_scale(row_means(width, [&](int i, Index k) {
              const Floats deviation = centered(i, k);
              return deviation * deviation;
            })));
      const int count = int(least(kFloats, rows - first));
      for (Index k = 0; k < width; k += kFloats) {
        const Floats gain = load<Floats>(gain_ + k), shift = load<Floats>(shift_ + k);
        for (int i = 0; i < count; ++i) {
          const Floats normed = centered(i, k) * scales[i];
          store(x[first + i] + k, normed);
          activate<Kind>(normed * gain + shift, y[first + i] + k, slope[first + i] + k);
        }
      }
    }
  }

  template <class Kind>
  void backward_with(const LayerTile& tile, Index rows, float* partial) const {
    const Index width = width_;
    const float *gains = gain_, *scales = tile.scales;
    const Rows<float> x = tile.x, delta = tile.y_gradient, kept = tile.kept<Kind>();
    const Rows<float> x_gradient = tile.x_gradient;
    for (Index first = 0; first < rows; first += kFloats) {
      const int count = int(least(kFloats, rows - first));
      for (Index k = 0; k < width; k += kFloats) {
        const Floats gain = load<Floats>(gains + k);
        Floats of_gain = load<Floats>(partial + k), of_shift = load<Floats>(partial + whole_ + k);
        for (Index i = first; i < first + count; ++i) {
          const Floats own = Kind::backward(load<Floats>(delta[i] + k), load<Floats>(kept[i] + k));
          of_gain += own * load<Floats>(x[i] + k);
          of_shift += own;
          store(delta[i] + k, own * gain);
        }
        store(partial + k, of_gain), store(partial + whole_ + k, of_shift);
      }
      float means[kFloats], products[kFloats];
      const auto of_normed = [&](int i, Index k) { return load<Floats>(delta[first + i] + k); };
      const auto normed = [&](int i, Index k) { return load<Floats>(x[first + i] + k); };
      store(means, row_means(width, of_normed));
      store(products,
            row_means(width, [&](int i, Index k) { return of_normed(i, k) * normed(i, k); }));
      for (int i = 0; i < count; ++i) {
        const Floats scale(scales[first + i]), mean(means[i]), product(products[i]);
        for (Index k = 0; k < width; k += kFloats)
          store(x_gradient[first + i] + k,
                norm_gradient(of_normed(i, k), normed(i, k), scale, mean, product));
      }
    }
  }

  Index width_, whole_;
  Activation activation_;
  float *gain_ = nullptr, *shift_ = nullptr;
};

}  // namespace

std::unique_ptr<CpuLayer> make_norm_layer(const Piece& piece, Activation activation) {
  return std::make_unique<NormLayer>(piece.rows, activation);
}

}  // namespace pyacrl
