// How a stored observation becomes the float32 features that a network reads.
#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

enum class DType { f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, boolean };

struct Half {
  std::uint16_t bits;

  PYACRL_HD explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 0    ? float(fraction) * 0x1p-24f
                       : exponent == 31 ? __builtin_huge_valf()  // or NaN; either is refused
                                        : float(1024 + fraction) * 0x1p-25f * float(1 << exponent);
    return bits >> 15 ? -size : size;
  }
  PYACRL_HD explicit operator double() const { return double(float(*this)); }
};

// Calls visit with `data` as a pointer to its real type.
template <class Visit>
PYACRL_HD void visit_typed(DType dtype, const void* data, const Visit& visit) {
  switch (dtype) {
    case DType::f16: return visit(static_cast<const Half*>(data));
    case DType::f32: return visit(static_cast<const float*>(data));
    case DType::f64: return visit(static_cast<const double*>(data));
    case DType::i8: return visit(static_cast<const std::int8_t*>(data));
    case DType::i16: return visit(static_cast<const std::int16_t*>(data));
    case DType::i32: return visit(static_cast<const std::int32_t*>(data));
    case DType::i64: return visit(static_cast<const std::int64_t*>(data));
    case DType::u8:
    case DType::boolean: return visit(static_cast<const std::uint8_t*>(data));
    case DType::u16: return visit(static_cast<const std::uint16_t*>(data));
    case DType::u32: return visit(static_cast<const std::uint32_t*>(data));
    case DType::u64: return visit(static_cast<const std::uint64_t*>(data));
  }
}

PYACRL_HD constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64:
    case DType::u64: return 8;
    case DType::f32:
    case DType::i32:
    case DType::u32: return 4;
    case DType::f16:
    case DType::i16:
    case DType::u16: return 2;
    default: return 1;
  }
}

struct Encoding {
  static constexpr double kClip = 10;  // standard deviations

  DType dtype;
  Index size;     // stored elements per observation
  Index classes;  // above 0: the one int64 element, less `start`, is one-hot encoded
  Index start;
  const double* mean;  // null without normalisation
  const double* scale;

  bool operator==(const Encoding&) const = default;

  PYACRL_HD Index features() const { return classes > 0 ? classes : size; }
  PYACRL_HD Index bytes() const { return size * size_of(dtype); }

  // The one feature that is 1, or -1 if the observation is out of range.
  PYACRL_HD Index hot(const void* observations, Index row) const {
    const std::uint64_t index = static_cast<const std::uint64_t*>(observations)[row] - start;
    return index < std::uint64_t(classes) ? Index(index) : -1;
  }

  // Writes features [begin, end) of observation `row` to out[feature * stride].
  PYACRL_HD void encode(const void* observations, Index row, Index begin, Index end, float* out,
                        Index stride = 1) const {
    encode_columns(observations, row, Every(), begin, end, out, stride);
  }

  // The same, with feature columns[k] in the place of feature k.
  template <class Columns>
  PYACRL_HD void encode_columns(const void* observations, Index row, Columns columns, Index begin,
                                Index end, float* out, Index stride = 1) const {
    if (classes > 0) {
      const Index one = hot(observations, row);
      for (Index k = begin; k < end; ++k) out[k * stride] = columns[k] == one;
      return;
    }
    visit_typed(dtype, observations, [&](const auto* typed) {
      typed += row * size;
      if (!mean) {
        for (Index k = begin; k < end; ++k) out[k * stride] = float(typed[columns[k]]);
        return;
      }
      for (Index k = begin; k < end; ++k) {
        const Index from = columns[k];
        const double z = (double(typed[from]) - mean[from]) * scale[from];
        out[k * stride] = float(z < -kClip ? -kClip : z > kClip ? kClip : z);
      }
    });
  }

  struct Every {
    PYACRL_HD Index operator[](Index k) const { return k; }
  };
};

void encode(const Executor&, const Encoding&, const void* observations, Index count,
            float* features);

}  // namespace pyacrl
