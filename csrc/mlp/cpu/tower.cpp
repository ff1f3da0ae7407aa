#include "mlp/cpu/tower.h"

#include "mlp/activation.h"

namespace pyacrl {
namespace {

constexpr int kChunkRows = 32;

// Runs `lay_out` twice with a function that hands out floats: to count them, then for real.
template <class LayOut>
void carve(const Executor& executor, Scratch<float>& memory, const LayOut& lay_out) {
  Index used = 0;
  const auto take = [&](Index count) {
    float* start = memory.data() ? memory.data() + used : nullptr;
    used += round_up(count, 16);
    return start;
  };
  lay_out(take);
  memory.reserve(executor, std::exchange(used, 0));
  lay_out(take);
}

template <Activation kKind>
void activate_rows(Rows<float> x, Index rows, Index width) {
  for (Index i = 0; i < rows; ++i)
    for (Index k = 0; k < width; k += kFloats)
      store(x[i] + k, activate<kKind>(load<Floats>(x[i] + k)));
}

// Takes `delta` back through an activation, and adds its column sums to the bias's gradient.
template <Activation kKind>
void backpropagate_rows(Rows<float> delta, Rows<const float> output, Index rows, Index width,
                        float* bias_gradient, bool first_tile) {
  for (Index k = 0; k < width; k += kFloats) {
    Floats sum = first_tile ? Floats(0) : load<Floats>(bias_gradient + k);
    for (Index i = 0; i < rows; ++i) {
      const Floats x =
          backpropagate<kKind>(load<Floats>(delta[i] + k), load<Floats>(output[i] + k));
      store(delta[i] + k, x);
      sum += x;
    }
    store(bias_gradient + k, sum);
  }
}

// to[i] = the sum of element i of each partial. Returns the sum of their squares.
double sum_partials(Rows<const float> partials, Index count, Index offset, Index size, float* to) {
  Floats wide(0);
  float narrow = 0;
  for_lanes(size, [&]<class Real>(Real, Index i) {
    Real sum = load<Real>(partials[0] + offset + i);
    for (Index p = 1; p < count; ++p) sum += load<Real>(partials[p] + offset + i);
    store(to + i, sum);
    if constexpr (Scalar<Real>)
      narrow += sum * sum;
    else
      wide += sum * sum;
  });
  return xsimd::reduce_add(wide) + narrow;
}

}  // namespace

CpuTower::CpuTower(const Executor& executor, const Tower& tower, Activation activation,
                   const Rollout& rollout)
    : tower_(tower),
      activation_(activation),
      encoding_(rollout.encoding),
      looks_up_(encoding_.classes > 0 && tower.layers.size() > 1),
      loss_inputs_(LossTile::input_columns(rollout)),
      layers_(tower.layers.size()) {
  for (int l = 0; l < int(layers_.size()); ++l) {
    const Layer& layer = tower.layers[l];
    Packed& packed = layers_[l];
    const bool is_head = l + 1 == int(layers_.size());
    packed.inputs = layer.inputs;
    packed.outputs = layer.outputs;
    packed.weighted = is_head && head().log_std >= 0 ? head().log_std : layer.outputs;
    const bool is_table = l == 0 && looks_up_;
    packed.gradient_transposed =
        is_table || (!is_head && layer.inputs < std::min(kFloats, layer.outputs));
    packed.weight_partial = partial_size_;
    partial_size_ += packed.gradient_transposed ? layer.inputs * padded(layer.outputs)
                                                : layer.outputs * padded(layer.inputs);
    packed.bias_partial = partial_size_;
    partial_size_ = round_up(partial_size_ + padded(layer.outputs), 32);
    weights_ += padded(layer.inputs) * layer.outputs;
    dense_weights_ += (is_table ? kFloats : padded(layer.inputs)) * layer.outputs;
    for (int p = 0; p < int(layer.pieces.size()); ++p)
      for (int row = 0; row < layer.pieces[p].rows; row += kChunkRows)
        chunks_.push_back({l, p, row, std::min(kChunkRows, layer.pieces[p].rows - row)});
  }
  carve(executor, memory_, [&](const auto& take) {
    for (Packed& layer : layers_) {
      const Index in = padded(layer.inputs), out = padded(layer.outputs);
      layer.weight = {take(out * in), in};
      layer.transposed = {&layer == &layers_.back() ? nullptr : take(in * out), out};
      layer.bias = take(out);
    }
  });
}

Workspace CpuTower::make_workspace(const Executor& executor) const {
  Workspace space;
  space.inputs.resize(layers_.size());
  carve(executor, space.memory, [&](const auto& take) {
    Index widest = 0;
    for (std::size_t l = 0; l < layers_.size(); ++l) {
      const Index stride = l == 0 && looks_up_ ? 0 : padded(layers_[l].inputs);
      space.inputs[l] = {take(kTileRows * stride), stride};
      if (l > 0) widest = std::max(widest, stride);
    }
    for (float*& delta : space.deltas) delta = take(kTileRows * widest);
    space.tile = {take(kTileRows * layers_.back().outputs), take(kTileRows * loss_inputs_),
                  take(kTileRows * kLossTerms), kTileRows};
  });
  return space;
}

void CpuTower::look_up(const Workspace& space, Index rows) const {
  const Packed& layer = layers_[0];
  for (Index i = 0; i < rows; ++i) {
    for (Index k = 0; k < layer.outputs; k += kFloats) {
      Floats y = load<Floats>(layer.bias + k);
      if (space.hot[i] >= 0) y += load<Floats>(layer.transposed[space.hot[i]] + k);
      store(space.inputs[1][i] + k, y);
    }
  }
}

void CpuTower::scatter(const Workspace& space, Index rows, Rows<const float> delta,
                       Rows<float> gradient) const {
  for (Index i = 0; i < rows; ++i) {
    if (space.hot[i] < 0) continue;
    float* sums = gradient[space.hot[i]];
    for (Index k = 0; k < layers_[0].outputs; k += kFloats)
      store(sums + k, load<Floats>(sums + k) + load<Floats>(delta[i] + k));
  }
}

void CpuTower::forward(Workspace& space, Index rows) const {
  const std::size_t hidden = layers_.size() - 1;
  for (std::size_t l = 0; l < hidden; ++l) {
    const Packed& layer = layers_[l];
    const Rows<float> x = space.inputs[l], y = space.inputs[l + 1];
    if (l == 0 && looks_up_)
      look_up(space, rows);
    else
      multiply({x.data,
                x.stride,
                1,
                layer.transposed,
                {layer.bias, 0},
                y,
                layer.inputs,
                &space.lookahead},
               rows, layer.outputs);
    if (activation_ == Activation::tanh)
      activate_rows<Activation::tanh>(y, rows, layer.outputs);
    else
      activate_rows<Activation::relu>(y, rows, layer.outputs);
  }
  const Packed& head = layers_.back();
  for (Index j = 0; j < head.outputs; ++j) {
    float* out = space.tile.outputs + j * kTileRows;
    if (j < head.weighted)
      dot_rows(space.inputs[hidden], rows, head.weight[j], head.inputs, head.bias[j], out);
    else
      for (Index i = 0; i < rows; i += kFloats) store(out + i, Floats(head.bias[j]));
  }
}

void CpuTower::backward(Workspace& space, Index rows, float* partial, bool first_tile) const {
  const Packed& head = layers_.back();
  for (Index j = 0; j < head.outputs; ++j) {
    Floats sum(0);
    for (Index i = 0; i < rows; i += kFloats)
      sum += load<Floats>(space.tile.outputs + j * kTileRows + i);
    float& bias_gradient = partial[head.bias_partial + j];
    bias_gradient = (first_tile ? 0 : bias_gradient) + xsimd::reduce_add(sum);
  }

  // The gradient at a layer's outputs: a column per output at the head, a row per sample below.
  const float* delta = space.tile.outputs;
  Index per_sample = 1, per_output = kTileRows;
  for (std::size_t l = layers_.size() - 1;; --l) {
    const Packed& layer = layers_[l];
    const Rows<float> x = space.inputs[l];
    const Rows<float> gradient{partial + layer.weight_partial, layer.gradient_transposed
                                                                   ? layer.transposed.stride
                                                                   : layer.weight.stride};
    const Rows<const float> start{first_tile ? nullptr : gradient.data, gradient.stride};
    if (l == 0 && looks_up_) {
      if (first_tile) std::fill_n(gradient.data, layer.inputs * gradient.stride, 0.0f);
      return scatter(space, rows, {delta, per_sample}, gradient);
    }
    if (layer.gradient_transposed)
      multiply({x.data, 1, x.stride, {delta, per_sample}, start, gradient, rows, &space.lookahead},
               layer.inputs, layer.outputs);
    else
      multiply({delta, per_output, per_sample, x, start, gradient, rows, &space.lookahead},
               layer.weighted, layer.inputs);
    if (l == 0) return;

    const Rows<float> below{space.deltas[l % 2], x.stride};
    multiply(
        {delta, per_sample, per_output, layer.weight, {}, below, layer.weighted, &space.lookahead},
        rows, layer.inputs);
    float* bias_gradient = partial + layers_[l - 1].bias_partial;
    if (activation_ == Activation::tanh)
      backpropagate_rows<Activation::tanh>(below, x, rows, layer.inputs, bias_gradient, first_tile);
    else
      backpropagate_rows<Activation::relu>(below, x, rows, layer.inputs, bias_gradient, first_tile);
    delta = below.data, per_sample = below.stride, per_output = 1;
  }
}

void CpuTower::pack(const Chunk& chunk) {
  const Packed& layer = layers_[chunk.layer];
  const Piece& piece = tower_.layers[chunk.layer].pieces[chunk.piece];
  const Index first = piece.first_row + chunk.begin;
  std::copy_n(piece.bias.value + chunk.begin, chunk.rows, layer.bias + first);
  if (!piece.weight.value) return;
  const Rows<const float> from{piece.weight.value + chunk.begin * layer.inputs, layer.inputs};
  const Rows<float> to{layer.weight[first], layer.weight.stride};
  for (Index row = 0; row < chunk.rows; ++row)
    for_lanes(from.stride,
              [&]<class Real>(Real, Index k) { store(to[row] + k, load<Real>(from[row] + k)); });
  if (layer.transposed.data)
    transpose(to, chunk.rows, layer.inputs,
              {layer.transposed.data + first, layer.transposed.stride});
}

double CpuTower::reduce(const Chunk& chunk, Rows<const float> partials, Index count) const {
  const Packed& layer = layers_[chunk.layer];
  const Piece& piece = tower_.layers[chunk.layer].pieces[chunk.piece];
  const Index first = piece.first_row + chunk.begin;
  double squares = sum_partials(partials, count, layer.bias_partial + first, chunk.rows,
                                piece.bias.gradient + chunk.begin);
  if (!piece.weight.value) return squares;
  const Rows<float> to{piece.weight.gradient + chunk.begin * layer.inputs, layer.inputs};
  if (layer.gradient_transposed) {
    const auto sum_column = [&](Index k, float* column) {
      squares +=
          sum_partials(partials, count, layer.weight_partial + k * layer.transposed.stride + first,
                       chunk.rows, column);
    };
    Index k = 0;
    for (; k + kFloats <= layer.inputs; k += kFloats) {
      float columns[kFloats][kChunkRows] = {}, turned[kChunkRows][kFloats];
      for (int j = 0; j < kFloats; ++j) sum_column(k + j, columns[j]);
      transpose({columns[0], kChunkRows}, kFloats, chunk.rows, {turned[0], kFloats});
      for (Index row = 0; row < chunk.rows; ++row) store(to[row] + k, load<Floats>(turned[row]));
    }
    for (; k < layer.inputs; ++k) {
      float column[kChunkRows];
      sum_column(k, column);
      for (Index row = 0; row < chunk.rows; ++row) to[row][k] = column[row];
    }
    return squares;
  }
  const Index run =
      layer.weight.stride == layer.inputs ? chunk.rows : 1;  // unpadded rows are one run
  for (Index row = 0; row < chunk.rows; row += run)
    squares +=
        sum_partials(partials, count, layer.weight_partial + (first + row) * layer.weight.stride,
                     run * layer.inputs, to[row]);
  return squares;
}

void CpuTower::descend(const Chunk& chunk, const Descent& plan) {
  const Descent descent = plan;
  const auto descend_rows = [&](const Parameter parameter, Index width) {
    for_lanes(chunk.rows * width, [&]<class Real>(Real, Index i) {
      descent.apply<Real>(parameter, chunk.begin * width + i);
    });
  };
  const Piece& piece = tower_.layers[chunk.layer].pieces[chunk.piece];
  descend_rows(piece.bias, 1);
  if (piece.weight.value) descend_rows(piece.weight, layers_[chunk.layer].inputs);
  pack(chunk);
}

}  // namespace pyacrl
