// Where an env writes its observation and its info, by name.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string_view>
#include <type_traits>

#include "pyacrl/host/description.h"
#include "pyacrl/host/text.h"

namespace pyacrl::host {

// How a row is stored. pyacrl.spaces.observation_layout decides, and Python passes it on.
struct RowLayout {
  struct Part {
    const Space* space;
    std::int64_t size, begin, end;
  };
  static constexpr std::size_t kMostParts = 64;

  std::vector<Part> parts;
  int element_bytes;  // 1 for uint8, 4 for float32, 8 for a bare Discrete's int64
};

// Assign it a number, or an array or container of any depth; for a dict, assign each entry.
class Observation {
 public:
  struct Entry {
    Observation& observation;
    std::size_t part;

    template <class Values>
    void operator=(const Values& values) const {
      observation.write(part, values);
    }
    void operator=(std::initializer_list<double> values) const { observation.write(part, values); }
  };

  Observation(const RowLayout& layout, void* row) : layout_(layout), row_(row) {}

  Entry operator[](std::string_view name) {
    for (std::size_t i = 0; i < layout_.parts.size(); ++i)
      if (layout_.parts[i].space->name == name) return {*this, i};
    throw std::out_of_range(name.empty() ? "the observation is a dict: assign each of its entries"
                                         : text("the observation has no entry ", name));
  }
  template <class Values>
  void operator=(const Values& values) {
    (*this)[""] = values;
  }
  void operator=(std::initializer_list<double> values) { (*this)[""] = values; }

  void require_whole() const {
    for (std::size_t i = 0; i < layout_.parts.size(); ++i)
      if (!(written_ >> i & 1)) refuse(layout_.parts[i], "was not assigned in observe()");
  }

 private:
  [[noreturn]] static void refuse(const RowLayout::Part& part, const auto&... problem) {
    const std::string& name = part.space->name;
    throw std::invalid_argument(
        text("the observation", name.empty() ? "" : "'s ", name, " ", problem...));
  }

  template <class Values, class Visit>
  static void for_numbers(const Values& values, const Visit& visit) {
    if constexpr (std::is_arithmetic_v<Values> || std::is_enum_v<Values>)
      visit(values);
    else
      for (const auto& inner : values) for_numbers(inner, visit);
  }

  template <class Values>
  void write(std::size_t index, const Values& values) {
    const RowLayout::Part& part = layout_.parts[index];
    std::int64_t size = 0;
    for_numbers(values, [&](auto) { ++size; });
    if (size != part.size) refuse(part, "takes ", part.size, " numbers, not ", size);
    if (layout_.element_bytes == 1)
      store(part, values, static_cast<std::uint8_t*>(row_) + part.begin);
    else if (layout_.element_bytes == 4)
      store(part, values, static_cast<float*>(row_) + part.begin);
    else
      for_numbers(values, [&](auto x) { *static_cast<std::int64_t*>(row_) = choice(part, 0, x); });
    written_ |= std::uint64_t(1) << index;
  }

  template <class Values, class Element>
  static void store(const RowLayout::Part& part, const Values& values, Element* to) {
    const Space& space = *part.space;
    if (space.kind == Space::Kind::box)
      return for_numbers(values, [&](auto x) { *to++ = Element(x); });
    if (space.kind == Space::Kind::image)
      return for_numbers(values, [&](auto x) {
        if (!(double(x) >= 0 && double(x) <= 255)) refuse(part, "has a pixel outside 0 to 255");
        *to++ = std::uint8_t(x);
      });
    std::fill_n(to, part.end - part.begin, Element(0));
    std::size_t element = 0;
    for_numbers(values, [&](auto x) {
      to[choice(part, element, x)] = 1;
      to += space.choices[element++];
    });
  }

  static std::int64_t choice(const RowLayout::Part& part, std::size_t element, auto value) {
    const std::int64_t choices = part.space->choices[element];
    if (!(double(value) >= 0 && double(value) < double(choices)))
      refuse(part, "is outside 0 to ", choices - 1);
    return std::int64_t(value);
  }

  const RowLayout& layout_;
  void* row_;
  std::uint64_t written_ = 0;
};

// What is not assigned is left out of Python's info.
class Info {
 public:
  Info(const Description& description, double* values)
      : description_(description), values_(values) {}

  double& operator[](std::string_view name) {
    for (std::size_t i = 0; i < description_.info.size(); ++i)
      if (description_.info[i].name == name) return values_[i];
    throw std::out_of_range(text("describe() lists no info called ", name));
  }

 private:
  const Description& description_;
  double* values_;
};

}  // namespace pyacrl::host
