#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace pyacrl {

// Moments of dead units decay into subnormal numbers, which some processors handle very slowly.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace pyacrl
