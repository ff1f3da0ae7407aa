#include "net/cpu/linear.h"

namespace pyacrl {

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

void LinearLayer::allocate(Arena& arena) {
  const Index in = padded(inputs_), out = padded(outputs_);
  weight_ = {arena.take(out * in), in};
  transposed_ = {needs_transposed_ ? arena.take(in * out) : nullptr, out};
  bias_ = arena.take(out);
}

void LinearLayer::pack(const Chunk& chunk) {
  std::copy_n(chunk.bias.value, chunk.rows, bias_ + chunk.first_row);
  if (!chunk.weight.value) return;
  const Rows<const float> from{chunk.weight.value, inputs_};
  const Rows<float> to{weight_[chunk.first_row], weight_.stride};
  for (Index row = 0, rows = chunk.rows; row < rows; ++row)
    for_lanes(from.stride,
              [&]<class Real>(Real, Index k) { store(to[row] + k, load<Real>(from[row] + k)); });
  if (needs_transposed_)
    transpose(to, chunk.rows, inputs_, {transposed_.data + chunk.first_row, transposed_.stride});
}

double LinearLayer::reduce(const Chunk& chunk, Rows<const float> partials, Index count) const {
  const Index first = chunk.first_row, rows = chunk.rows;
  double squares = sum_partials(partials, count, bias_partial_ + first, rows, chunk.bias.gradient);
  if (!chunk.weight.value) return squares;
  const Rows<float> to{chunk.weight.gradient, inputs_};
  if (gradient_transposed_) {
    const auto sum_column = [&](Index k, float* column) {
      squares += sum_partials(partials, count, k * transposed_.stride + first, rows, column);
    };
    Index k = 0;
    for (; k + kFloats <= inputs_; k += kFloats) {
      float columns[kFloats][kChunkRows] = {}, turned[kChunkRows][kFloats];
      for (int j = 0; j < kFloats; ++j) sum_column(k + j, columns[j]);
      transpose({columns[0], kChunkRows}, kFloats, rows, {turned[0], kFloats});
      for (Index row = 0; row < rows; ++row) store(to[row] + k, load<Floats>(turned[row]));
    }
    for (; k < inputs_; ++k) {
      float column[kChunkRows];
      sum_column(k, column);
      for (Index row = 0; row < rows; ++row) to[row][k] = column[row];
    }
    return squares;
  }
  const Index run = weight_.stride == inputs_ ? rows : 1;  // unpadded rows are one run
  for (Index row = 0; row < rows; row += run)
    squares +=
        sum_partials(partials, count, (first + row) * weight_.stride, run * inputs_, to[row]);
  return squares;
}

}  // namespace pyacrl
