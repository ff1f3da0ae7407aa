// One tower on a CPU: its packed weights, and the passes over a tile of samples.
#pragma once

#include <vector>

#include "mlp/cpu/dense.h"
#include "mlp/optimizer.h"
#include "pyacrl/parallel.h"

namespace pyacrl {

inline constexpr int kTileRows = 96;  // a multiple of kBlockRows and of every vector width

// One thread's activations for one tower.
struct Workspace {
  Scratch<float> memory;
  std::vector<Rows<float>> inputs;  // of each layer
  Index hot[kTileRows];             // in place of one-hot inputs: each one's class, or -1
  float* deltas[2];
  const void* upcoming[5 * kTileRows];
  Lookahead lookahead;  // over `upcoming`
  LossTile tile;
};

class CpuTower {
 public:
  // Up to kChunkRows rows of one piece: the unit in which the optimiser's work is shared out.
  struct Chunk {
    int layer, piece, begin, rows;
  };

  CpuTower(const Executor&, const Tower&, Activation, const Rollout&);

  const HeadRows& head() const { return tower_.head; }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  Index weights() const { return weights_; }
  // Of those, the ones that each sample multiplies.
  Index dense_weights() const { return dense_weights_; }
  Index partial_size() const { return partial_size_; }
  Workspace make_workspace(const Executor&) const;

  void encode(Workspace& space, const void* observations, Index row, Index into) const {
    if (looks_up_)
      space.hot[into] = encoding_.hot(observations, row);
    else
      encoding_.encode(observations, row, 0, encoding_.features(), space.inputs[0][into]);
  }
  // From encoded inputs to the head's outputs in space.tile.
  void forward(Workspace&, Index rows) const;
  // From the gradient in space.tile to a partial gradient, which the first tile overwrites.
  void backward(Workspace&, Index rows, float* partial, bool first_tile) const;

  void pack(const Chunk&);
  // Sums `count` partial gradients into the parameters' own, and returns its sum of squares.
  double reduce(const Chunk&, Rows<const float> partials, Index count) const;
  void descend(const Chunk&, const Descent&);

 private:
  struct Packed {
    Index inputs, outputs;
    Index weighted;          // outputs that have weights
    Rows<float> weight;      // [outputs, inputs]
    Rows<float> transposed;  // [inputs, outputs]; hidden layers only
    float* bias;
    // A partial gradient has the layout of `weight`, or of `transposed` where that pads less.
    bool gradient_transposed;
    Index weight_partial, bias_partial;
  };

  void look_up(const Workspace&, Index rows) const;
  void scatter(const Workspace&, Index rows, Rows<const float> delta, Rows<float> gradient) const;

  Tower tower_;
  Activation activation_;
  Encoding encoding_;
  bool looks_up_;  // a one-hot input picks a row of the first layer, with no product
  int loss_inputs_;
  std::vector<Packed> layers_;
  std::vector<Chunk> chunks_;
  Scratch<float> memory_;
  Index weights_ = 0, dense_weights_ = 0, partial_size_ = 0;
};

}  // namespace pyacrl
