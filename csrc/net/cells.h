// One step of one unit of each recurrent cell, for SIMD lanes and CUDA threads alike. The gates are
// in torch's order.
#pragma once

#include "net/activation.h"

namespace pyacrl {

// Where a unit's numbers lie. In each array, one gate or one state comes `gap` after another.
struct Unit {
  float* gates;      // from the input's product, to activated, to the gradient of that product
  float* recurrent;  // the previous output's product, and then its gradient
  const float* before;
  float* after;
  float* carry;  // the gradient of `after` that comes from later steps, and then that of `before`
  Index gap;
};

// `backward` takes the gradient of the output from the layer above. What it leaves in `carry` still
// lacks the part that goes through the recurrent product.
struct Lstm {
  // Without kAdds, the caller has added `recurrent` to `gates`. It is not needed afterwards, since
  // both products have the same gradient.
  template <class Real, bool kAdds>
  PYACRL_HD static void forward(const Unit& u) {
    Real gate[4];
    PYACRL_UNROLL
    for (int g = 0; g < 4; ++g) {
      Real sum = load<Real>(u.gates + g * u.gap);
      if constexpr (kAdds) sum += load<Real>(u.recurrent + g * u.gap);
      gate[g] = g == 2 ? fast_tanh(sum) : sigmoid(sum);
    }
    const Real cell = gate[1] * load<Real>(u.before + u.gap) + gate[0] * gate[2];
    PYACRL_UNROLL
    for (int g = 0; g < 4; ++g) store(u.gates + g * u.gap, gate[g]);
    store(u.after, gate[3] * fast_tanh(cell));
    store(u.after + u.gap, cell);
  }

  template <class Real>
  PYACRL_HD static void backward(const Unit& u, Real from_above) {
    const Real input = load<Real>(u.gates), forget = load<Real>(u.gates + u.gap);
    const Real candidate = load<Real>(u.gates + 2 * u.gap),
               output = load<Real>(u.gates + 3 * u.gap);
    const Real before = load<Real>(u.before + u.gap),
               shown = fast_tanh(load<Real>(u.after + u.gap));
    const Real of_output = from_above + load<Real>(u.carry);
    const Real of_cell = load<Real>(u.carry + u.gap) + Tanh::backward(of_output * output, shown);
    store(u.gates, of_cell * candidate * input * (1.0f - input));
    store(u.gates + u.gap, of_cell * before * forget * (1.0f - forget));
    store(u.gates + 2 * u.gap, Tanh::backward(of_cell * input, candidate));
    store(u.gates + 3 * u.gap, of_output * shown * output * (1.0f - output));
    store(u.carry, Real(0));
    store(u.carry + u.gap, of_cell * forget);
  }
};

struct Gru {
  template <class Real, bool>
  PYACRL_HD static void forward(const Unit& u) {
    const Real reset = sigmoid(load<Real>(u.gates) + load<Real>(u.recurrent));
    const Real keep = sigmoid(load<Real>(u.gates + u.gap) + load<Real>(u.recurrent + u.gap));
    const Real candidate =
        fast_tanh(load<Real>(u.gates + 2 * u.gap) + reset * load<Real>(u.recurrent + 2 * u.gap));
    store(u.after, candidate + keep * (load<Real>(u.before) - candidate));
    store(u.gates, reset);
    store(u.gates + u.gap, keep);
    store(u.gates + 2 * u.gap, candidate);
  }

  template <class Real>
  PYACRL_HD static void backward(const Unit& u, Real from_above) {
    const Real reset = load<Real>(u.gates), keep = load<Real>(u.gates + u.gap);
    const Real candidate = load<Real>(u.gates + 2 * u.gap);
    const Real of_output = from_above + load<Real>(u.carry), of_new = of_output * (1.0f - keep);
    const Real of_candidate = Tanh::backward(of_new, candidate);
    const Real of_reset =
        of_candidate * load<Real>(u.recurrent + 2 * u.gap) * reset * (1.0f - reset);
    const Real of_keep = of_new * keep * (load<Real>(u.before) - candidate);
    store(u.gates, of_reset), store(u.recurrent, of_reset);
    store(u.gates + u.gap, of_keep), store(u.recurrent + u.gap, of_keep);
    store(u.gates + 2 * u.gap, of_candidate), store(u.recurrent + 2 * u.gap, of_candidate * reset);
    store(u.carry, of_output * keep);
  }
};

// It has no recurrent product.
struct MinGru {
  template <class Real, bool>
  PYACRL_HD static void forward(const Unit& u) {
    const Real renew = sigmoid(load<Real>(u.gates)), before = load<Real>(u.before);
    store(u.after, before + renew * (load<Real>(u.gates + u.gap) - before));
    store(u.gates, renew);
  }

  template <class Real>
  PYACRL_HD static void backward(const Unit& u, Real from_above) {
    const Real renew = load<Real>(u.gates), of_output = from_above + load<Real>(u.carry);
    const Real change = load<Real>(u.gates + u.gap) - load<Real>(u.before);
    const Real of_before = of_output * (1.0f - renew);
    store(u.gates, of_before * renew * change);
    store(u.gates + u.gap, of_output * renew);
    store(u.carry, of_before);
  }
};

template <class Visit>
PYACRL_HD void visit_cell(Cell cell, const Visit& visit) {
  switch (cell) {
#define PYACRL_CELL_CASE(name, Type) \
  case Cell::name: return visit(Type());
    PYACRL_CELLS(PYACRL_CELL_CASE)
  }
}

}  // namespace pyacrl
