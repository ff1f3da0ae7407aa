#include "net/cpu/tower.h"

namespace pyacrl {

CpuTower::CpuTower(const Executor& executor, const Architecture& architecture, const Tower& tower,
                   const RowScale* scales)
    : tower_(tower),
      encoding_(architecture.encoding),
      looks_up_(encoding_.classes > 0 && tower.layers.size() > 1) {
  const int depth = int(tower.layers.size());
  for (int l = 0; l < depth; ++l) {
    const Layer& layer = tower.layers[l];
    if (l + 1 == depth)
      layers_.push_back(make_head_layer(layer, tower.head, scales));
    else if (l == 0 && looks_up_)
      layers_.push_back(make_lookup_layer(layer, architecture.activation));
    else
      layers_.push_back(make_dense_layer(layer, architecture.activation));
    partial_starts_.push_back(partial_size_);
    partial_size_ += layers_[l]->partial_size();
    weights_ += padded(layer.inputs) * layer.outputs;
    multiplications_ += layers_[l]->multiplications();
    for (const Piece& piece : layer.pieces)
      for (int row = 0; row < piece.rows; row += kChunkRows)
        chunks_.push_back({l, piece.first_row + row, std::min(kChunkRows, piece.rows - row),
                           layer.inputs, piece.weight.from(Index(row) * layer.inputs),
                           piece.bias.from(row)});
  }
  memory_.carve(executor, [&] {
    for (const auto& layer : layers_) layer->allocate(memory_);
  });
}

std::unique_ptr<Workspace> CpuTower::make_workspace(const Executor& executor) const {
  auto space = std::make_unique<Workspace>();
  Arena& memory = space->memory;
  std::vector<LayerTile>& tiles = space->tiles;
  tiles.resize(layers_.size(), {{}, {}, {}, {}, space->hot, &space->lookahead});
  memory.carve(executor, [&] {
    Index widest = 0;
    for (std::size_t l = 0; l < tiles.size(); ++l) {
      const Index stride = l == 0 && looks_up_ ? 0 : padded(tower_.layers[l].inputs);
      tiles[l].x = {memory.take(kTileRows * stride), stride};
      if (l > 0) widest = std::max(widest, stride);
    }
    // A gradient is needed only until the next one is made, so two arrays take turns.
    float* gradients[] = {memory.take(kTileRows * widest), memory.take(kTileRows * widest)};
    for (std::size_t l = 1; l < tiles.size(); ++l) {
      tiles[l - 1].y = tiles[l].x;
      tiles[l - 1].y_gradient = tiles[l].x_gradient = {gradients[l % 2], tiles[l].x.stride};
    }
    tiles.back().y = tiles.back().y_gradient = {
        memory.take(Index(kTileRows) * tower_.layers.back().outputs), kTileRows};
  });
  return space;
}

void CpuTower::forward(Workspace& space, Index rows) const {
  for (std::size_t l = 0; l < layers_.size(); ++l) layers_[l]->forward(space.tiles[l], rows);
}

void CpuTower::backward(Workspace& space, Index rows, float* partial, bool first_tile) const {
  for (std::size_t l = layers_.size(); l-- > 0;)
    layers_[l]->backward(space.tiles[l], rows, partial + partial_starts_[l], first_tile);
}

}  // namespace pyacrl
