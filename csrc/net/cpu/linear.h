// The parameters of a layer that computes bias + weight * x: their packed copies and gradient.
#pragma once

#include "net/cpu/layer.h"

namespace pyacrl {

class LinearLayer : public CpuLayer {
 public:
  void allocate(Arena&) override;
  Index partial_size() const override { return round_up(bias_partial_ + padded(outputs_), 32); }
  Index multiplications() const override { return padded(inputs_) * outputs_; }
  void pack(const Chunk&) override;
  double reduce(const Chunk&, Rows<const float> partials, Index count) const override;

  // x_gradient = start + y_gradient * weight. A null `start` is zero.
  void pass_back(Rows<const float> y_gradient, Rows<const float> start, Rows<float> x_gradient,
                 Index rows, Lookahead* lookahead) const {
    multiply(
        {y_gradient.data, y_gradient.stride, 1, weight_, start, x_gradient, outputs_, lookahead},
        rows, inputs_);
  }

 protected:
  // A partial gradient has the layout of `weight_` or of `transposed_`, and then the bias's.
  LinearLayer(const Layer& layer, bool needs_transposed, bool gradient_transposed)
      : inputs_(layer.inputs),
        outputs_(layer.outputs),
        needs_transposed_(needs_transposed),
        gradient_transposed_(gradient_transposed),
        bias_partial_(gradient_transposed ? inputs_ * padded(outputs_)
                                          : outputs_ * padded(inputs_)) {}

  Rows<float> weight_gradient(float* partial) const {
    return {partial, gradient_transposed_ ? transposed_.stride : weight_.stride};
  }

  Index inputs_, outputs_;
  bool needs_transposed_, gradient_transposed_;
  Index bias_partial_;
  Rows<float> weight_{};      // [outputs, inputs]
  Rows<float> transposed_{};  // [inputs, outputs]
  float* bias_ = nullptr;
};

std::unique_ptr<LinearLayer> make_dense_layer(const Layer&, Activation);
// The same function of one-hot inputs, which pick a row of the weights and need no product.
std::unique_ptr<LinearLayer> make_lookup_layer(const Layer&, Activation);
// `scales` may be null.
std::unique_ptr<LinearLayer> make_head_layer(const Layer&, const HeadRows&, const RowScale* scales);

}  // namespace pyacrl
