#pragma once

#include "pyacrl/parallel.h"

namespace pyacrl {

// Elements of one row that one item handles: GPU threads share a row, a CPU thread takes it whole.
inline constexpr Index kRowPiece = kOnGrid ? 4 : Index(1) << 40;

}  // namespace pyacrl
