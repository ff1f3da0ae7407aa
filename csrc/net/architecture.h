// What a network is made of, for every back end. Its arrays are a module's own, borrowed.
#pragma once

#include <vector>

#include "net/encoding.h"

namespace pyacrl {

// Float32 arrays of one shape. `gradient` is the last minibatch's, before clipping. A network that
// only acts needs `value` alone.
struct Parameter {
  float *value = nullptr, *gradient = nullptr, *first_moment = nullptr, *second_moment = nullptr;

  bool is_trainable() const { return gradient && first_moment && second_moment; }
  // The same arrays, from element `i` on.
  Parameter from(Index i) const {
    const auto moved = [i](float* array) { return array ? array + i : nullptr; };
    return {moved(value), moved(gradient), moved(first_moment), moved(second_moment)};
  }
};

// Rows [first_row, first_row + rows) of a layer. The log standard deviations are a piece of the
// head that has a bias and no weight.
struct Piece {
  int first_row, rows;
  Parameter weight, bias;
};

struct Layer {
  int inputs, outputs;
  std::vector<Piece> pieces;
  Piece norm = {};  // of a layer norm after it: the gains as weights, and the shifts as biases

  bool has_norm() const { return norm.rows > 0; }
};

// Where a head's outputs start, or -1 for one that it lacks.
struct HeadRows {
  int policy = -1, value = -1, log_std = -1;
  int policy_outputs = 0;
  int means = 0;  // the last of the policy's outputs, each with its log_std
};

// Each is a struct in net/activation.h, and has this name in Python.
#define PYACRL_ACTIVATIONS(X) \
  X(none, Identity) X(tanh, Tanh) X(relu, Relu) X(elu, Elu) X(silu, Silu) X(gelu, Gelu)
// The same for net/cells.h.
#define PYACRL_CELLS(X) X(lstm, Lstm) X(gru, Gru) X(mingru, MinGru)

#define PYACRL_KIND_ENUMERATOR(name, Type) name,
enum class Activation { PYACRL_ACTIVATIONS(PYACRL_KIND_ENUMERATOR) };
enum class Cell { PYACRL_CELLS(PYACRL_KIND_ENUMERATOR) };

// The arrays of a linear layer. Its outputs are as many as its biases.
struct Linear {
  Index outputs;
  Parameter weight, bias;
  Parameter gain = {}, shift = {};  // of a layer norm after it, if there is one
};

// A recurrent layer. The rows of its two linear maps are one gate's after another's.
struct Memory {
  Cell cell;
  Linear input, recurrent;  // a minGRU's `recurrent` has no outputs
  int inputs = 0, size = 0;
  int state_column = 0;  // where its part of the network's state begins

  int gates() const { return int(input.outputs) / size; }
  // A state is the output, then any other vector of `size`.
  int states() const { return cell == Cell::lstm ? 2 : 1; }
  // As layers whose gates begin `stride` rows apart, with zeros between them.
  Layer input_layer(int stride) const;
  Layer recurrent_layer(int stride) const;
};

// Any memories, any hidden layers, then a head. Separate networks are two towers and a shared trunk
// is one.
struct Tower {
  std::vector<std::int32_t> columns;  // the features that it reads; empty for all
  std::vector<Memory> memories;
  std::vector<Layer> layers;
  HeadRows head;

  int features() const { return memories.empty() ? layers[0].inputs : memories[0].inputs; }
};

// means' = offset + scale * means, and log_std' = log_std + log(scale). Either may be null.
struct ActionScaling {
  const float *scale = nullptr, *offset = nullptr;
};

// A part that a tower lacks has no outputs. `log_std` has no weight.
struct TowerParts {
  std::vector<std::int32_t> columns;
  std::vector<Memory> memories;
  std::vector<Linear> hidden;
  Linear policy{}, value{}, log_std{};
};

struct Architecture {
  Encoding encoding;
  Activation activation;
  bool tf32;  // GPU products may round their inputs to 10 bits
  ActionScaling scaling = {};
  std::vector<Tower> towers = {};  // the one with the policy comes first
  int state_size = 0;              // of all its memories together

  // Throws std::invalid_argument unless the parts make a tower that can follow the earlier ones.
  void add_tower(const TowerParts&);

  const HeadRows& first_head() const { return towers[0].head; }
  // The tower that has the value, or -1.
  int critic() const;
  bool is_trainable() const;
  // Tanh or ReLU layers on the whole observation, and nothing else.
  bool is_plain() const;
};

// How many gates a cell has.
int gates_of(Cell);

}  // namespace pyacrl
