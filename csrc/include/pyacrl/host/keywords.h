// The constants and data tables that Python gives an env.
#pragma once

#include <cmath>
#include <concepts>
#include <map>
#include <optional>
#include <stdexcept>

#include "pyacrl/host/description.h"
#include "pyacrl/host/text.h"

namespace pyacrl::host {

// Doubles with any number of axes. Its indices are checked.
class Table {
 public:
  explicit Table(Shape shape) : shape_(std::move(shape)), values_(count(shape_)) {}
  Table(Shape shape, std::vector<double> values)
      : shape_(std::move(shape)), values_(std::move(values)) {
    if (values_.size() != count(shape_))
      throw std::invalid_argument("a table's values must fill its shape");
  }

  const Shape& shape() const { return shape_; }
  double operator()(std::integral auto... indices) const {
    return values_[offset({std::int64_t(indices)...})];
  }
  double& operator()(std::integral auto... indices) {
    return values_[offset({std::int64_t(indices)...})];
  }

 private:
  static std::size_t count(const Shape& shape) { return Space{Space::Kind::box, shape}.size(); }

  std::size_t offset(std::initializer_list<std::int64_t> indices) const {
    if (indices.size() != shape_.size())
      throw std::out_of_range(text("this table takes ", shape_.size(), " indices"));
    std::size_t at = 0, axis = 0;
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= shape_[axis])
        throw std::out_of_range(text("index ", index, " is outside axis ", axis,
                                     " of a table, whose length is ", shape_[axis]));
      at = at * shape_[axis++] + index;
    }
    return at;
  }

  Shape shape_;
  std::vector<double> values_;
};

// Each call declares a keyword with its default, and gives the value that is to be used.
class Keywords {
 public:
  explicit Keywords(std::map<std::string, Table> given) : given_(std::move(given)) {}

  double number(const std::string& name, double fallback) {
    return *(declared_[name] = take(name, Table({}, {fallback}))());
  }
  std::int64_t integer(const std::string& name, std::int64_t fallback) {
    const double value = number(name, double(fallback));
    if (value != std::floor(value) || std::abs(value) > 0x1p53)
      throw std::invalid_argument(name + " must be a whole number of up to 53 bits");
    return std::int64_t(value);
  }
  // One that is given has as many axes as the default, of any lengths.
  Table table(const std::string& name, Table fallback) {
    declared_[name] = std::nullopt;
    return take(name, std::move(fallback));
  }

  // With the values of those that are numbers.
  const std::map<std::string, std::optional<double>>& declared() const { return declared_; }

 private:
  Table take(const std::string& name, Table fallback) const {
    const auto found = given_.find(name);
    if (found == given_.end()) return fallback;
    const std::size_t axes = fallback.shape().size();
    if (found->second.shape().size() == axes) return found->second;
    throw std::invalid_argument(axes ? text(name, " must be an array with ndim ", axes)
                                     : text(name, " must be a number"));
  }

  std::map<std::string, Table> given_;
  std::map<std::string, std::optional<double>> declared_;
};

}  // namespace pyacrl::host
