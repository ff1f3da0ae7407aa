#pragma once

#include <locale>
#include <sstream>

namespace pyacrl::host {

// The pieces one after another, with every digit of a double, in any locale.
[[gnu::cold, gnu::noinline]] std::string text(const auto&... pieces) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  stream.precision(17);
  (stream << ... << pieces);
  return stream.str();
}

}  // namespace pyacrl::host
