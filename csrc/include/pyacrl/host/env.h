// What the author of an env with any kind of state includes. It runs on the host's threads:
//
//   struct MyEnv {
//     struct State { ... };           // plain data; each episode starts from its defaults
//     explicit MyEnv(Keywords&);      // optional: reads constants and tables
//     Description describe() const;
//     void reset(State&, Random&) const;
//     Outcome step(State&, std::span<const std::int64_t> action, Random&) const;  // float for a
//     box void observe(const State&, Observation&) const; void mask(const State&, std::span<bool>
//     allowed) const;  // optional; they arrive true void report(const State&, Info&) const; //
//     optional
//   };
//
// Many threads share the one struct, so all that changes belongs in `State`. Any of them may throw.
#pragma once

#include "pyacrl/host/description.h"
#include "pyacrl/host/keywords.h"
#include "pyacrl/host/outputs.h"
#include "pyacrl/host/random.h"

namespace pyacrl::host {

struct Outcome {
  double reward;
  bool terminated = false, truncated = false;
};

}  // namespace pyacrl::host
