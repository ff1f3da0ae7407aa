// A network that runs on a packed copy of a module's parameters.
#pragma once

#include <memory>

#include "net/architecture.h"

namespace pyacrl {

// What a network with memories goes on from. States are [count, state size].
struct Recall {
  const float* state = nullptr;
  const std::uint8_t* flags = nullptr;  // where one equals `forgets_if`, the state is taken as zero
  bool forgets_if = true;
  float* next_state = nullptr;  // may be `state`, or null

  PYACRL_HD bool forgets(Index row) const { return flags && (flags[row] != 0) == forgets_if; }
};

struct Forward {
  const void* observations;
  Index count;
  float* outputs;              // [count, policy outputs], or null
  float* values;               // [count], or null
  const std::uint8_t* needed;  // rows outside this mask may be left unwritten; null for all
  Recall recall = {};
};

class Network {
 public:
  // Throws std::length_error if this back end cannot hold it.
  static std::unique_ptr<Network> make(const Executor&, const Architecture&);
  virtual ~Network() = default;

  const Architecture& architecture() const { return architecture_; }

  // Copies the parameters into the kernels' layout. Call it whenever others may have changed them.
  virtual void refresh(const Executor&) = 0;
  virtual void forward(const Executor&, const Forward&) = 0;

 protected:
  explicit Network(const Architecture& architecture) : architecture_(architecture) {}

 private:
  Architecture architecture_;
};

}  // namespace pyacrl
