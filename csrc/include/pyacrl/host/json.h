// An env's description as the JSON that pyacrl/envs/native/library.py reads.
#pragma once

#include <iomanip>

#include "pyacrl/host/keywords.h"

namespace pyacrl::host {

inline std::string json(double number) {
  if (std::isnan(number)) return "NaN";
  return std::isinf(number) ? number < 0 ? "-Infinity" : "Infinity" : text(number);
}
inline std::string json(const std::string& name) { return text(std::quoted(name)); }
inline std::string json(std::int64_t number) { return text(number); }
inline std::string json(const Space&);
inline std::string json(const InfoField& field) {
  const char* dtypes[] = {"float64", "int64", "bool"};
  return text("[", json(field.name), ",", json(dtypes[int(field.shown_as)]), "]");
}
inline std::string json(const std::pair<const std::string, std::optional<double>>& keyword) {
  return text("[", json(keyword.first), ",", keyword.second ? json(*keyword.second) : "null", "]");
}

std::string json_list(const auto& items) {
  std::string list;
  for (const auto& item : items) (list += list.empty() ? "" : ",") += json(item);
  return text("[", list, "]");
}

// clang-format off
inline std::string json(const Space& space) {
  const char* kinds[] = {"box", "image", "discrete", "multi_discrete", "dict"};
  return text(R"({"kind":)", json(kinds[int(space.kind)]),
              R"(,"name":)", json(space.name),
              R"(,"shape":)", json_list(space.shape),
              R"(,"low":)", json_list(space.low),
              R"(,"high":)", json_list(space.high),
              R"(,"choices":)", json_list(space.choices),
              R"(,"entries":)", json_list(space.entries), "}");
}

inline std::string json(const Description& env, const Keywords& keywords, bool has_masks,
                        std::size_t state_bytes) {
  return text(R"({"id":)", json(env.id),
              R"(,"max_episode_steps":)", env.max_episode_steps,
              R"(,"observation_space":)", json(env.observation_space),
              R"(,"action_space":)", json(env.action_space),
              R"(,"info":)", json_list(env.info),
              R"(,"keywords":)", json_list(keywords.declared()),
              R"(,"has_masks":)", has_masks ? "true" : "false",
              R"(,"state_bytes":)", state_bytes, "}");
}
// clang-format on

}  // namespace pyacrl::host
