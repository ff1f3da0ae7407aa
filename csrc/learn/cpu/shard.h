// One thread takes a share of a minibatch through one tower, the loss and back.
#pragma once

#include "learn/loss.h"
#include "net/cpu/tower.h"

namespace pyacrl {

// One thread's memory for the loss.
struct alignas(64) LossSpace {
  Scratch<float> columns;  // the terms, then the inputs
  const void* upcoming[5 * kTileRows];
};

// Threads write these side by side, so each has a cache line of its own.
struct alignas(64) LossSums {
  double terms[kLossTerms];
};

class ShardPass {
 public:
  // The most sequences that go side by side. More would only push their rows out of the cache.
  static constexpr Index kSequences = 16;

  ShardPass(const Executor& executor, const Rollout& rollout, const LossSettings& settings,
            const BatchScale& scale, const CpuTower& tower, Workspace& space, LossSpace& loss_space,
            float* partial)
      : executor_(executor),
        rollout_(rollout),
        settings_(settings),
        scale_(scale),
        tower_(tower),
        space_(space),
        loss_space_(loss_space),
        tile_{space.outputs(), loss_space.columns.data() + kLossTerms * kTileRows,
              loss_space.columns.data(), kTileRows},
        partial_(partial) {}

  // Overwrites the partial gradient with that of these samples, or sequences.
  LossSums run(const std::uint32_t* items, Index count) {
    std::fill_n(tile_.terms, kLossTerms * kTileRows, 0.0f);
    if (rollout_.sequences.state_size == 0) {
      take_samples(items, count);
    } else {
      const Index groups = ceil_div(count, kSequences);
      for (Index i = 0; i < groups && !executor_.interrupted(); ++i)
        take_sequences(items + count * i / groups, count * (i + 1) / groups - count * i / groups);
    }
    LossSums sums;
    for (int k = 0; k < kLossTerms; ++k) {
      Floats sum(0);
      for (int i = 0; i < kTileRows; i += kFloats)
        sum += load<Floats>(tile_.terms + k * kTileRows + i);
      sums.terms[k] = xsimd::reduce_add(sum);
    }
    return sums;
  }

 private:
  static constexpr Index kCachedSamples = 16384;

  void take_samples(const std::uint32_t* samples, Index count) {
    for (Index first = 0; first < count; first += kTileRows) {
      if (first % (4 * kTileRows) == 3 * kTileRows && executor_.interrupted()) break;
      const int rows = int(least(kTileRows, count - first));
      tower_.encode(space_, rollout_.observations, rows,
                    [&](Index i) { return samples[first + i]; });
      fetch(samples + first, rows);
      if (rollout_.samples() > kCachedSamples)
        look_ahead(samples + first + rows, least(kTileRows, count - first - rows));
      tower_.forward(space_, rows);
      differentiate(rows, [&](int i) { return first_lanes(rows - i); });
      tower_.backward(space_, rows, partial_, first == 0);
    }
    space_.lookahead = {};  // the network may outlive these addresses
  }

  // The memories go forward through every step. Then all the rest is done tile by tile, last first.
  void take_sequences(const std::uint32_t* sequences, Index count) {
    const Sequences& stored = rollout_.sequences;
    const Index length = stored.length, tiles = ceil_div(length, kTileRows / count);
    Index firsts[kSequences];
    for (Index s = 0; s < count; ++s) {
      firsts[s] = rollout_.sample_in(sequences[s], 0);
      tower_.load_state(space_, s, stored.states + Index(sequences[s]) * stored.state_size);
    }
    const auto steps_of = [&](Index tile) {
      const Index first = length * tile / tiles;
      return Steps{count, first, length * (tile + 1) / tiles - first};
    };
    // Any sample stands in past the end of a short sequence, where it affects no real step.
    const auto each_row = [&](Steps steps, const auto& body) {
      for (Index t = steps.first, i = 0; t < steps.first + steps.count; ++t)
        for (Index s = 0; s < count; ++s, ++i) {
          const Index sample = firsts[s] + t * rollout_.envs;
          body(int(i), least(sample, rollout_.samples() - 1), rollout_.is_experience(sample));
        }
    };

    for (Index tile = 0; tile < tiles; ++tile) {
      const Steps steps = steps_of(tile);
      Index samples[kTileRows];
      each_row(steps, [&, row = steps.first_row()](int i, Index sample, bool) {
        samples[i] = sample;
        space_.starts[row + i] = stored.episode_starts[sample];
      });
      tower_.encode(
          space_, rollout_.observations, steps.rows(), [&](Index i) { return samples[i]; },
          steps.first_row());
      tower_.remember(space_, steps);
    }
    for (Index tile = tiles; tile-- > 0; is_first_tile_ = false) {
      const Steps steps = steps_of(tile);
      float live[kTileRows] = {};
      each_row(steps, [&](int i, Index sample, bool is_live) {
        tile_.fetch(rollout_, tower_.head(), settings_, sample, i);
        live[i] = is_live;
      });
      tower_.forward(space_, steps.rows(), steps.first_row());
      differentiate(steps.rows(), [&](int i) { return load<Floats>(live + i) > Floats(0); });
      tower_.backward(space_, steps.rows(), partial_, is_first_tile_);
      tower_.backward_through_time(space_, steps, tile + 1 == tiles, partial_, is_first_tile_);
    }
  }

  // From copies, so that the compiler can take the tests and the addresses out of the loop.
  void fetch(const std::uint32_t* samples, int count) const {
    const Rollout rollout = rollout_;
    const HeadRows head = tower_.head();
    const LossSettings settings = settings_;
    const LossTile tile = tile_;
    for (int i = 0; i < count; ++i) tile.fetch(rollout, head, settings, samples[i], i);
  }

  template <class Live>
  void differentiate(Index rows, const Live& live) const {
    for (int i = 0; i < rows; i += kFloats)
      LossLanes<Floats>(tile_, i, live(i), settings_, scale_)
          .differentiate(rollout_, tower_.head());
  }

  // In a large rollout, a shuffled sample is a cache miss in each of its arrays.
  void look_ahead(const std::uint32_t* samples, Index count) const {
    const HeadRows& head = tower_.head();
    const void** end = loss_space_.upcoming;
    for (Index i = 0; i < count; ++i) {
      *end++ = rollout_.observations_at(samples[i]);
      if (head.value >= 0) *end++ = rollout_.returns + samples[i];
      if (head.policy < 0) continue;
      *end++ = rollout_.log_probs + samples[i];
      *end++ = rollout_.advantages + samples[i];
      *end++ = rollout_.actions_at(samples[i]);
    }
    space_.lookahead = {loss_space_.upcoming, end};
  }

  const Executor& executor_;
  const Rollout& rollout_;
  const LossSettings& settings_;
  const BatchScale& scale_;
  const CpuTower& tower_;
  Workspace& space_;
  LossSpace& loss_space_;
  const LossTile tile_;
  float* partial_;
  bool is_first_tile_ = true;
};

}  // namespace pyacrl
