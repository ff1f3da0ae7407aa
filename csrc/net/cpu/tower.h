// One tower on a CPU: it takes a tile of samples through its layers, and back.
#pragma once

#include <vector>

#include "net/cpu/memory.h"

namespace pyacrl {

// One thread's activations for one tower.
struct Workspace {
  Arena memory;
  // The observations: of a tile, or of all the rows that memories keep.
  Rows<float> inputs;
  std::vector<Index> hot;
  std::vector<std::uint8_t> starts;  // of episodes
  std::vector<MemorySpace> memories;
  std::vector<LayerTile> tiles;  // of each layer after the memories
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
  std::unique_ptr<Workspace> make_workspace(const Executor&, Index rows) const;

  // Observation row_of(i) becomes input `into` + i, for each i under `count`.
  template <class RowOf>
  void encode(Workspace& space, const void* observations, Index count, const RowOf& row_of,
              Index into = 0) const {
    const Encoding encoding = encoding_;  // which the stores cannot then touch
    const Rows<float> inputs = space.inputs.from(into);
    const auto each = [&](const auto& body) {
      for (Index i = 0; i < count; ++i) body(row_of(i), i);
    };
    if (looks_up_)
      each([&](Index row, Index i) { space.hot[into + i] = encoding.hot(observations, row); });
    else if (!tower_.columns.empty())
      each([&](Index row, Index i) {
        encoding.encode_columns(observations, row, tower_.columns.data(), 0, tower_.features(),
                                inputs[i]);
      });
    else if (encoding.dtype == DType::f32 && !encoding.mean)
      each([&, stored = static_cast<const float*>(observations)](Index row, Index i) {
        copy_floats(stored + row * encoding.size, encoding.size, inputs[i]);
      });
    else
      each([&](Index row, Index i) {
        encoding.encode(observations, row, 0, encoding.features(), inputs[i]);
      });
  }
  // Through the layers after any memories, whose outputs it takes from `first_row` on.
  void forward(Workspace&, Index rows, Index first_row = 0) const;
  // Adds to a partial gradient, which the first tile overwrites instead.
  void backward(Workspace&, Index rows, float* partial, bool first_tile) const;

  // These are CpuMemory's, for all the memories.
  void load_state(Workspace&, Index sequence, const float* state) const;
  void store_state(Workspace&, Index row, float* state) const;
  void remember(Workspace&, Steps) const;
  void backward_through_time(Workspace&, Steps, bool is_last, float* partial,
                             bool first_tile) const;

  void pack(const Chunk& chunk) { layers_[chunk.layer]->pack(chunk); }
  // Sums `count` partial gradients into the parameters' own, and returns its sum of squares.
  double reduce(const Chunk& chunk, Rows<const float> partials, Index count) const {
    return layers_[chunk.layer]->reduce(
        chunk, {partials.data + partial_starts_[chunk.layer], partials.stride}, count);
  }

 private:
  // Takes in a layer whose pieces have `inputs` weights a row.
  void add(std::unique_ptr<CpuLayer>, const std::vector<Piece>&, int inputs);
  CpuMemory::Map add_linear(const Layer&, Activation, bool is_first);
  // What memory `index` reads in those steps.
  LayerTile below(Workspace&, std::size_t index, Steps) const;

  Tower tower_;
  Encoding encoding_;
  bool looks_up_;
  std::vector<std::unique_ptr<CpuLayer>> layers_;  // the memories' maps, then the others
  std::vector<CpuMemory> memories_;
  std::size_t first_layer_ = 0;  // after those maps
  std::vector<Index> widths_;    // of the inputs of each from there on
  std::vector<Index> partial_starts_;
  std::vector<Chunk> chunks_;
  Arena memory_;
  Index weights_ = 0, multiplications_ = 0, partial_size_ = 0;
};

}  // namespace pyacrl
