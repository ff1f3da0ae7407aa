// One tower on a CPU: it takes a tile of samples through its layers, and back.
#pragma once

#include <vector>

#include "net/cpu/layer.h"

namespace pyacrl {

// One thread's activations for one tower.
struct Workspace {
  Arena memory;
  std::vector<LayerTile> tiles;  // of each layer
  Index hot[kTileRows];
  Lookahead lookahead;

  // The head's, kTileRows for each output. `backward` expects their gradient in their place.
  float* outputs() const { return tiles.back().y.data; }
};

class CpuTower {
 public:
  // `scales` is for its head, or null.
  CpuTower(const Executor&, const Architecture&, const Tower&, const RowScale* scales);

  const HeadRows& head() const { return tower_.head; }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  Index weights() const { return weights_; }
  Index multiplications() const { return multiplications_; }
  Index partial_size() const { return partial_size_; }
  std::unique_ptr<Workspace> make_workspace(const Executor&) const;

  void encode(Workspace& space, const void* observations, Index row, Index into) const {
    if (looks_up_)
      space.hot[into] = encoding_.hot(observations, row);
    else
      encoding_.encode(observations, row, 0, encoding_.features(), space.tiles[0].x[into]);
  }
  void forward(Workspace&, Index rows) const;
  // Adds to a partial gradient, which the first tile overwrites instead.
  void backward(Workspace&, Index rows, float* partial, bool first_tile) const;

  void pack(const Chunk& chunk) { layers_[chunk.layer]->pack(chunk); }
  // Sums `count` partial gradients into the parameters' own, and returns its sum of squares.
  double reduce(const Chunk& chunk, Rows<const float> partials, Index count) const {
    return layers_[chunk.layer]->reduce(
        chunk, {partials.data + partial_starts_[chunk.layer], partials.stride}, count);
  }

 private:
  Tower tower_;
  Encoding encoding_;
  bool looks_up_;
  std::vector<std::unique_ptr<CpuLayer>> layers_;
  std::vector<Index> partial_starts_;
  std::vector<Chunk> chunks_;
  Arena memory_;
  Index weights_ = 0, multiplications_ = 0, partial_size_ = 0;
};

}  // namespace pyacrl
