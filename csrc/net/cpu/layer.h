// What a tower asks of each kind of layer on a CPU.
#pragma once

#include <memory>

#include "net/action_scaling.h"
#include "net/cpu/arena.h"
#include "net/cpu/products.h"

namespace pyacrl {

inline constexpr int kTileRows = 96;  // a multiple of kBlockRows and of every vector width
inline constexpr int kChunkRows = 32;

// One layer's view of a tile of samples. A head's outputs have a row per output, and everything
// else has a row per sample.
struct LayerTile {
  Rows<float> x, y;
  Rows<float> x_gradient, y_gradient;  // the first layer has no x_gradient
  const Index* hot;                    // in place of one-hot inputs: each one's class, or -1
  Lookahead* lookahead;
  Rows<float> slope = {};   // of an activation that keeps it
  float* scales = nullptr;  // of a layer norm, for each sample

  // What an activation's `backward` takes.
  template <class Kind>
  Rows<float> kept() const {
    return Kind::kKeepsSlope ? slope : y;
  }
};

// Up to kChunkRows rows of one piece: the unit in which work on parameters is shared out.
struct Chunk {
  int layer, first_row, rows, inputs;
  Parameter weight, bias;  // from `first_row` on
};

// A layer with its packed parameters. A partial gradient is its sum over some of the samples, in a
// layout of the layer's choice.
class CpuLayer {
 public:
  virtual ~CpuLayer() = default;

  virtual void allocate(Arena&) = 0;
  // Takes any memory that a tile needs besides its inputs, outputs and their gradients.
  virtual void equip(LayerTile&, Arena&) const {}
  virtual Index partial_size() const = 0;
  // How many weights each sample is multiplied by, padding included.
  virtual Index multiplications() const = 0;

  virtual void forward(const LayerTile&, Index rows) const = 0;
  // May overwrite y_gradient. Adds to `partial`, which the first tile overwrites instead.
  virtual void backward(const LayerTile&, Index rows, float* partial, bool first_tile) const = 0;

  virtual void pack(const Chunk&) = 0;
  // Sums `count` partial gradients into the parameters' own, and returns its sum of squares.
  virtual double reduce(const Chunk&, Rows<const float> partials, Index count) const = 0;
};

// to[i] = the sum of element offset + i of each partial. Returns the sum of their squares.
double sum_partials(Rows<const float> partials, Index count, Index offset, Index size, float* to);

// A layer norm of `piece.rows` values, then an activation. It overwrites its inputs.
std::unique_ptr<CpuLayer> make_norm_layer(const Piece& piece, Activation);

}  // namespace pyacrl
