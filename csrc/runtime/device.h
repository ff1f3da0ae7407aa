#pragma once

#include <optional>
#include <string>

namespace pyacrl {

// Why this module's kernels cannot run on that card, if they cannot. A host module has no reason.
std::optional<std::string> check_device(int ordinal);

}  // namespace pyacrl
