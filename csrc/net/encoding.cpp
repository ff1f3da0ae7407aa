#include "net/encoding.h"

#include "runtime/row_piece.h"

namespace pyacrl {

void encode(const Executor& executor, const Encoding& encoding, const void* observations,
            Index count, float* features) {
  const Index width = encoding.features(), pieces = ceil_div(width, kRowPiece);
  for_each(executor, count * pieces, 2 + 0.2 * double(width), [=] PYACRL_KERNEL(Index i) {
    const Index row = kOnGrid ? i / pieces : i, begin = (i - row * pieces) * kRowPiece;
    encoding.encode(observations, row, begin, least(begin + kRowPiece, width),
                    features + row * width);
  });
}

}  // namespace pyacrl
