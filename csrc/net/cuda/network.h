// Lays a network out for the GPU kernels and launches them.
#pragma once

#include "net/cuda/forward.h"
#include "net/cuda/slots.h"

namespace pyacrl {

// The network with a size of tile.
struct Tiling {
  GpuLayout layout;
  int shared_bytes;

  int blocks_for(Index samples, int most) const {
    return int(least(ceil_div(samples, layout.tile.samples), std::max(most, 1)));
  }
};

class GpuNetwork final : public Network {
 public:
  GpuNetwork(const Executor&, const Architecture&);

  void refresh(const Executor&) override;
  void forward(const Executor&, const Forward&) override;

  int tower_count() const { return int(architecture().towers.size()); }
  const Slots& slots() const { return slots_; }
  // Of one block's sums for one tower.
  int partial_size() const { return partial_size_; }
  // The widest tile that leaves `spare_rows` after each tower's. Throws std::length_error if none.
  Tiling fit_tile(const Executor&, int spare_rows) const;

  // `forward`, with a ForwardKernel's `with_policy`.
  template <class WithPolicy>
  void run(const Executor& executor, const Forward& job, bool wants_policy,
           const WithPolicy& with_policy) const {
    visit_mode(architecture(),
               [&]<class Mode>(Mode) { launch<Mode>(executor, job, wants_policy, with_policy); });
  }

 private:
  template <class Mode, class WithPolicy>
  void launch(const Executor& executor, const Forward& job, bool wants_policy,
              const WithPolicy& with_policy) const {
    using Kernel = ForwardKernel<Mode, WithPolicy>;
    const int critic = architecture().critic(), bytes = tiling_.shared_bytes;
    wants_policy |= job.recall.next_state != nullptr;  // each tower has a part of the state
    const bool wants_value = (job.values || job.recall.next_state) && critic >= 0;
    if (job.count == 0 || (!wants_policy && !wants_value)) return;
    const int first = wants_policy ? 0 : critic, towers = (wants_value ? critic : 0) - first + 1;
    const int blocks =
        tiling_.blocks_for(job.count, resident_blocks<Kernel>(executor, bytes) / towers);
    launch_blocks(executor, blocks, towers, bytes,
                  Kernel{tiling_.layout, job, first, blocks, with_policy});
  }

  void lay_out_tile(const Executor&, int tower);
  void lay_out_weights(int tower, std::vector<Slot>&);

  HeadScales scales_;
  Tiling tiling_{};
  int packed_size_ = 0, partial_size_ = 0;
  Slots slots_{};
  Scratch<Slot> slot_memory_;
  Scratch<float> packed_;
  Scratch<std::int32_t> columns_[2];
};

}  // namespace pyacrl
