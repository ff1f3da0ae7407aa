// Each kind of layer's passes over a tile.
#include "net/activation.h"
#include "net/cpu/linear.h"

namespace pyacrl {
namespace {

// A linear map, then an activation.
class HiddenLayer : public LinearLayer {
 public:
  void equip(LayerTile& tile, Arena& arena) const override {
    if (keeps_slope(activation_))
      tile.slope = {arena.take(kTileRows * tile.y.stride), tile.y.stride};
  }

 protected:
  HiddenLayer(const Layer& layer, Activation activation, bool gradient_transposed)
      : LinearLayer(layer, true, gradient_transposed), activation_(activation) {}

  void activate(const LayerTile& tile, Index rows) const {
    if (activation_ == Activation::none) return;
    visit_activation(activation_, [&]<class Kind>(Kind) {
      activate_rows<Kind>(tile.y, tile.kept<Kind>(), rows, outputs_);
    });
  }

  // Takes y_gradient back through the activation, and adds its column sums to the bias's gradient.
  void backpropagate(const LayerTile& tile, Index rows, float* partial, bool first_tile) const {
    visit_activation(activation_, [&]<class Kind>(Kind) {
      backpropagate_rows<Kind>(tile.y_gradient, tile.kept<Kind>(), rows, outputs_,
                               partial + bias_partial_, first_tile);
    });
  }

 private:
  template <class Kind>
  static void activate_rows(Rows<float> x, Rows<float> slope, Index rows, Index width) {
    for (Index i = 0; i < rows; ++i)
      for (Index k = 0; k < width; k += kFloats)
        pyacrl::activate<Kind>(load<Floats>(x[i] + k), x[i] + k, slope[i] + k);
  }

  template <class Kind>
  static void backpropagate_rows(Rows<float> delta, Rows<const float> kept, Index rows, Index width,
                                 float* bias_gradient, bool first_tile) {
    for (Index k = 0; k < width; k += kFloats) {
      Floats sum = first_tile ? Floats(0) : load<Floats>(bias_gradient + k);
      for (Index i = 0; i < rows; ++i) {
        const Floats x = Kind::backward(load<Floats>(delta[i] + k), load<Floats>(kept[i] + k));
        if constexpr (!std::is_same_v<Kind, Identity>) store(delta[i] + k, x);
        sum += x;
      }
      store(bias_gradient + k, sum);
    }
  }

  Activation activation_;
};

class DenseLayer final : public HiddenLayer {
 public:
  // With very few inputs, the transposed gradient has less padding.
  DenseLayer(const Layer& layer, Activation activation)
      : HiddenLayer(layer, activation, layer.inputs < std::min(kFloats, layer.outputs)) {}

  void forward(const LayerTile& tile, Index rows) const override {
    multiply(
        {tile.x.data, tile.x.stride, 1, transposed_, {bias_, 0}, tile.y, inputs_, tile.lookahead},
        rows, outputs_);
    activate(tile, rows);
  }

  void backward(const LayerTile& tile, Index rows, float* partial, bool first_tile) const override {
    backpropagate(tile, rows, partial, first_tile);
    const Rows<float> x = tile.x, delta = tile.y_gradient, gradient = weight_gradient(partial);
    const Rows<const float> start{first_tile ? nullptr : gradient.data, gradient.stride};
    if (gradient_transposed_)
      multiply({x.data, 1, x.stride, delta, start, gradient, rows, tile.lookahead}, inputs_,
               outputs_);
    else
      multiply({delta.data, 1, delta.stride, x, start, gradient, rows, tile.lookahead}, outputs_,
               inputs_);
    if (tile.x_gradient.data) pass_back(delta, {}, tile.x_gradient, rows, tile.lookahead);
  }
};

class LookupLayer final : public HiddenLayer {
 public:
  LookupLayer(const Layer& layer, Activation activation) : HiddenLayer(layer, activation, true) {}

  Index multiplications() const override { return kFloats * outputs_; }

  void forward(const LayerTile& tile, Index rows) const override {
    for (Index i = 0; i < rows; ++i) {
      for (Index k = 0; k < outputs_; k += kFloats) {
        Floats y = load<Floats>(bias_ + k);
        if (tile.hot[i] >= 0) y += load<Floats>(transposed_[tile.hot[i]] + k);
        store(tile.y[i] + k, y);
      }
    }
    activate(tile, rows);
  }

  void backward(const LayerTile& tile, Index rows, float* partial, bool first_tile) const override {
    backpropagate(tile, rows, partial, first_tile);
    const Rows<float> gradient = weight_gradient(partial);
    if (first_tile) std::fill_n(gradient.data, inputs_ * gradient.stride, 0.0f);
    for (Index i = 0; i < rows; ++i) {
      if (tile.hot[i] < 0) continue;
      float* sums = gradient[tile.hot[i]];
      for (Index k = 0; k < outputs_; k += kFloats)
        store(sums + k, load<Floats>(sums + k) + load<Floats>(tile.y_gradient[i] + k));
    }
  }
};

class HeadLayer final : public LinearLayer {
 public:
  HeadLayer(const Layer& layer, const HeadRows& head, const RowScale* scales)
      : LinearLayer(layer, false, false),
        weighted_(head.log_std >= 0 ? head.log_std : layer.outputs),
        scales_(scales) {}

  void forward(const LayerTile& tile, Index rows) const override {
    for (Index j = 0; j < weighted_; ++j)
      dot_rows(tile.x, rows, weight_[j], inputs_, bias_[j], tile.y[j]);
    for (Index j = weighted_; j < outputs_; ++j)
      for (Index i = 0; i < rows; i += kFloats) store(tile.y[j] + i, Floats(bias_[j]));
  }

  void backward(const LayerTile& tile, Index rows, float* partial, bool first_tile) const override {
    const Rows<float> delta = tile.y_gradient, gradient = weight_gradient(partial);
    for (Index j = 0; j < outputs_; ++j) {
      Floats sum(0);
      for (Index i = 0; i < rows; i += kFloats) sum += load<Floats>(delta[j] + i);
      float& bias_gradient = partial[bias_partial_ + j];
      bias_gradient = (first_tile ? 0 : bias_gradient) + xsimd::reduce_add(sum);
    }
    const Rows<const float> start{first_tile ? nullptr : gradient.data, gradient.stride};
    multiply({delta.data, delta.stride, 1, tile.x, start, gradient, rows, tile.lookahead},
             weighted_, inputs_);
    if (tile.x_gradient.data)
      multiply(
          {delta.data, 1, delta.stride, weight_, {}, tile.x_gradient, weighted_, tile.lookahead},
          rows, inputs_);
  }

  void pack(const Chunk& chunk) override {
    LinearLayer::pack(chunk);
    if (!scales_) return;
    for (Index j = chunk.first_row; j < chunk.first_row + chunk.rows; ++j) {
      bias_[j] = scales_[j].bias(bias_[j]);
      for (Index k = 0; j < weighted_ && k < inputs_; ++k)
        weight_[j][k] = scales_[j].weight(weight_[j][k]);
    }
  }

  double reduce(const Chunk& chunk, Rows<const float> partials, Index count) const override {
    double squares = LinearLayer::reduce(chunk, partials, count);
    if (!scales_) return squares;
    squares = 0;
    for (Index row = 0; row < chunk.rows; ++row) {
      const auto scale = [&, own = scales_[chunk.first_row + row]](float& gradient) {
        gradient = own.gradient(gradient);
        squares += double(gradient) * gradient;
      };
      scale(chunk.bias.gradient[row]);
      for (Index k = 0; chunk.weight.value && k < inputs_; ++k)
        scale(chunk.weight.gradient[row * inputs_ + k]);
    }
    return squares;
  }

 private:
  Index weighted_;  // outputs that have weights
  const RowScale* scales_;
};

}  // namespace

std::unique_ptr<LinearLayer> make_dense_layer(const Layer& layer, Activation activation) {
  return std::make_unique<DenseLayer>(layer, activation);
}

std::unique_ptr<LinearLayer> make_lookup_layer(const Layer& layer, Activation activation) {
  return std::make_unique<LookupLayer>(layer, activation);
}

std::unique_ptr<LinearLayer> make_head_layer(const Layer& layer, const HeadRows& head,
                                             const RowScale* scales) {
  return std::make_unique<HeadLayer>(layer, head, scales);
}

}  // namespace pyacrl
