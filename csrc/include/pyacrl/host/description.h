// An env's id, spaces and infos.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace pyacrl::host {

using Shape = std::vector<std::int64_t>;

// Made by the functions below, which are named after Gymnasium's spaces.
struct Space {
  enum class Kind { box, image, discrete, multi_discrete, dict } kind;
  Shape shape = {};
  std::vector<double> low = {}, high = {};  // one for all elements, or one each
  std::vector<std::int64_t> choices = {};   // of each element
  std::string name = {};                    // as an entry of a dict
  std::vector<Space> entries = {};

  std::int64_t size() const {
    std::int64_t product = 1;
    for (const std::int64_t length : shape) product *= length;
    return product;
  }
};

// Of float32.
inline Space box(double low, double high, Shape shape) {
  return {Space::Kind::box, std::move(shape), {low}, {high}};
}
inline Space box(std::vector<double> low, std::vector<double> high) {
  return {Space::Kind::box, {std::ssize(low)}, low, high};
}
// A Box of uint8, from 0 to 255.
inline Space image(std::int64_t height, std::int64_t width, std::int64_t channels) {
  return {Space::Kind::image, {height, width, channels}, {0}, {255}};
}
inline Space discrete(std::int64_t choices) {
  return {.kind = Space::Kind::discrete, .choices = {choices}};
}
inline Space multi_discrete(std::vector<std::int64_t> choices) {
  return {.kind = Space::Kind::multi_discrete, .shape = {std::ssize(choices)}, .choices = choices};
}
// Of the spaces above, in this order.
inline Space dict(std::vector<std::pair<std::string, Space>> entries) {
  Space space{Space::Kind::dict};
  for (auto& [name, entry] : entries) space.entries.emplace_back(std::move(entry)).name = name;
  return space;
}

// How Python shows an info.
enum class As { real, integer, flag };

struct InfoField {
  std::string name;
  As shown_as = As::real;
};

struct Description {
  std::string id;
  int max_episode_steps = 0;  // 0 for none
  Space observation_space, action_space;
  std::vector<InfoField> info = {};
};

}  // namespace pyacrl::host
