// How many threads a repeated job should use. What it costs to hand work to another core differs
// too much between machines for a fixed rule, and no result depends on the count, so it is timed.
// This class reads no clock: it is told each iteration's time.
#pragma once

#include <limits>

namespace pyacrl {

// Iterations are measured in turns of a few milliseconds. Now and then a rival count takes turns
// with the best one, and replaces it by winning several in a row.
class ThreadChooser {
 public:
  // For the next iteration, of the `most` that are allowed.
  int threads(int most) const;
  // An iteration on threads(most) took that long for that much work, in any unit.
  void record(int most, double seconds, double work);

 private:
  struct Turn {
    double seconds = 0, work = 0;
  };

  static constexpr double kSettleSeconds = 1e-3;  // after a change, for caches and sleeping threads
  static constexpr double kTurnSeconds = 2e-3;
  static constexpr double kTrialShare = 0.005;  // of all the time, for each of the two credits
  static constexpr int kWinsNeeded = 3;

  void end_best_turn(int most, const Turn&);
  void end_rival_turn(const Turn&);
  int pick_rival(int most);

  int best_ = std::numeric_limits<int>::max(), rival_ = 0, wins_ = 0;
  bool is_rivals_turn_ = false, tries_most_ = false;
  Turn turn_, best_turn_;
  double unsettled_ = kSettleSeconds;  // seconds still to be ignored
  // Seconds that slower rivals may waste: those with fewer threads, and those with more.
  double fewer_credit_ = 3 * kTurnSeconds, more_credit_ = 0;
};

}  // namespace pyacrl
