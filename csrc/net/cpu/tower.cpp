#include "net/cpu/tower.h"

namespace pyacrl {

CpuTower::CpuTower(const Executor& executor, const Architecture& architecture, const Tower& tower,
                   const RowScale* scales)
    : tower_(tower),
      encoding_(architecture.encoding),
      looks_up_(encoding_.classes > 0 && tower.columns.empty() &&
                tower.memories.size() + tower.layers.size() > 1) {
  for (const Memory& memory : tower.memories) {
    const int stride = CpuMemory::gate_stride(memory);
    const auto input = add_linear(memory.input_layer(stride), Activation::none, layers_.empty());
    CpuMemory::Map recurrent{};
    if (memory.recurrent.outputs > 0)
      recurrent = add_linear(memory.recurrent_layer(stride), Activation::none, false);
    memories_.emplace_back(memory, input, recurrent);
  }
  first_layer_ = layers_.size();
  for (const Layer& layer : tower.layers) {
    widths_.push_back(layer.inputs);
    if (&layer == &tower.layers.back()) {
      add(make_head_layer(layer, tower.head, scales), layer.pieces, layer.inputs);
      break;
    }
    const Activation activation = architecture.activation;
    add_linear(layer, layer.has_norm() ? Activation::none : activation, layers_.empty());
    if (!layer.has_norm()) continue;
    widths_.push_back(layer.outputs);
    add(make_norm_layer(layer.norm, activation), {layer.norm}, 1);
  }
  memory_.carve(executor, [&] {
    for (const auto& layer : layers_) layer->allocate(memory_);
  });
}

void CpuTower::add(std::unique_ptr<CpuLayer> layer, const std::vector<Piece>& pieces, int inputs) {
  for (const Piece& piece : pieces) {
    weights_ += padded(inputs) * piece.rows;
    for (int row = 0; row < piece.rows; row += kChunkRows)
      chunks_.push_back({int(layers_.size()), piece.first_row + row,
                         std::min(kChunkRows, piece.rows - row), inputs,
                         piece.weight.from(Index(row) * inputs), piece.bias.from(row)});
  }
  partial_starts_.push_back(partial_size_);
  partial_size_ += layer->partial_size();
  multiplications_ += layer->multiplications();
  layers_.push_back(std::move(layer));
}

CpuMemory::Map CpuTower::add_linear(const Layer& layer, Activation activation, bool is_first) {
  auto made = (is_first && looks_up_ ? make_lookup_layer : make_dense_layer)(layer, activation);
  const CpuMemory::Map map{made.get(), partial_size_};
  add(std::move(made), layer.pieces, layer.inputs);
  return map;
}

std::unique_ptr<Workspace> CpuTower::make_workspace(const Executor& executor, Index rows) const {
  auto space = std::make_unique<Workspace>();
  Arena& memory = space->memory;
  std::vector<LayerTile>& tiles = space->tiles;
  space->hot.resize(rows), space->starts.resize(rows), space->memories.resize(memories_.size());
  tiles.resize(widths_.size(), {{}, {}, {}, {}, space->hot.data(), &space->lookahead});
  memory.carve(executor, [&] {
    const Index input_stride = looks_up_ ? 0 : padded(tower_.features());
    tiles[0].x = space->inputs = {memory.take(rows * input_stride), input_stride};
    for (std::size_t m = 0; m < memories_.size(); ++m) {
      space->memories[m] = memories_[m].make_space(memory, rows);
      tiles[0].x_gradient = space->memories[m].output_gradient;
    }
    Index widest = 0;
    for (std::size_t l = 1; l < tiles.size(); ++l) {
      const Index stride = padded(widths_[l]);
      tiles[l].x = {memory.take(kTileRows * stride), stride};
      widest = std::max(widest, stride);
    }
    // A gradient is needed only until the next one is made, so two arrays take turns.
    float* gradients[] = {memory.take(kTileRows * widest), memory.take(kTileRows * widest)};
    for (std::size_t l = 1; l < tiles.size(); ++l) {
      tiles[l - 1].y = tiles[l].x;
      tiles[l - 1].y_gradient = tiles[l].x_gradient = {gradients[l % 2], tiles[l].x.stride};
      layers_[first_layer_ + l - 1]->equip(tiles[l - 1], memory);
    }
    tiles.back().y = tiles.back().y_gradient = {
        memory.take(Index(kTileRows) * tower_.layers.back().outputs), kTileRows};
  });
  return space;
}

void CpuTower::forward(Workspace& space, Index rows, Index first_row) const {
  if (!memories_.empty()) space.tiles[0].x = space.memories.back().after.from(first_row);
  for (std::size_t l = 0; l < space.tiles.size(); ++l)
    layers_[first_layer_ + l]->forward(space.tiles[l], rows);
}

void CpuTower::backward(Workspace& space, Index rows, float* partial, bool first_tile) const {
  for (std::size_t l = layers_.size(); l-- > first_layer_;)
    layers_[l]->backward(space.tiles[l - first_layer_], rows, partial + partial_starts_[l],
                         first_tile);
}

void CpuTower::load_state(Workspace& space, Index sequence, const float* state) const {
  for (std::size_t m = 0; m < memories_.size(); ++m)
    memories_[m].load_state(space.memories[m], sequence, state);
}

void CpuTower::store_state(Workspace& space, Index row, float* state) const {
  for (std::size_t m = 0; m < memories_.size(); ++m)
    memories_[m].store_state(space.memories[m], row, state);
}

LayerTile CpuTower::below(Workspace& space, std::size_t index, Steps steps) const {
  const Index row = steps.first_row();
  if (index == 0) return {space.inputs.from(row), {}, {}, {}, &space.hot[row], &space.lookahead};
  const MemorySpace& lower = space.memories[index - 1];
  return {lower.after.from(row), {}, lower.output_gradient, {}, nullptr, &space.lookahead};
}

void CpuTower::remember(Workspace& space, Steps steps) const {
  for (std::size_t m = 0; m < memories_.size(); ++m)
    memories_[m].forward(space.memories[m], below(space, m, steps), steps, space.starts.data());
}

void CpuTower::backward_through_time(Workspace& space, Steps steps, bool is_last, float* partial,
                                     bool first_tile) const {
  for (std::size_t m = memories_.size(); m-- > 0;) {
    if (is_last) memories_[m].clear_carry(space.memories[m], steps.sequences);
    memories_[m].backward(space.memories[m], below(space, m, steps), steps, space.starts.data(),
                          partial, first_tile);
  }
}

}  // namespace pyacrl
