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
};

// Where a head's outputs start, or -1 for one that it lacks.
struct HeadRows {
  int policy = -1, value = -1, log_std = -1;
  int policy_outputs = 0;
};

// Hidden layers, then a head. Separate networks are two towers and a shared trunk is one.
struct Tower {
  std::vector<Layer> layers;
  HeadRows head;
};

// Each is a struct in net/activation.h, and has this name in Python.
#define PYACRL_ACTIVATIONS(X) X(tanh, Tanh) X(relu, Relu)

enum class Activation {
#define PYACRL_ACTIVATION_ENUMERATOR(name, Type) name,
  PYACRL_ACTIVATIONS(PYACRL_ACTIVATION_ENUMERATOR)
};

// means' = offset + scale * means, and log_std' = log_std + log(scale). Either may be null.
struct ActionScaling {
  const float *scale = nullptr, *offset = nullptr;
};

// The arrays of a linear layer. Its outputs are as many as its biases.
struct Linear {
  Index outputs;
  Parameter weight, bias;
};

// A part that a tower lacks has no outputs. `log_std` has no weight.
struct TowerParts {
  std::vector<Linear> hidden;
  Linear policy{}, value{}, log_std{};
};

struct Architecture {
  Encoding encoding;
  Activation activation;
  bool tf32;  // GPU products may round their inputs to 10 bits
  ActionScaling scaling = {};
  std::vector<Tower> towers = {};  // the one with the policy comes first

  // Throws std::invalid_argument unless the parts make a tower that can follow the earlier ones.
  void add_tower(const TowerParts&);

  const HeadRows& first_head() const { return towers[0].head; }
  // The tower that has the value, or -1.
  int critic() const;
  bool is_trainable() const;
};

}  // namespace pyacrl
