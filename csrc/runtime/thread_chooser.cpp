#include "runtime/thread_chooser.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace pyacrl {

int ThreadChooser::threads(int most) const {
  return std::min(is_rivals_turn_ ? rival_ : best_, most);
}

void ThreadChooser::record(int most, double seconds, double work) {
  if (most < 2 || work <= 0) return;
  fewer_credit_ += kTrialShare * seconds;
  more_credit_ += kTrialShare * seconds;
  unsettled_ = std::max(unsettled_ - seconds, 0.0);
  if (unsettled_ > 0) return;
  turn_.seconds += seconds;
  turn_.work += work;
  if (turn_.seconds < kTurnSeconds) return;
  if (is_rivals_turn_)
    end_rival_turn(std::exchange(turn_, {}));
  else
    end_best_turn(most, std::exchange(turn_, {}));
}

void ThreadChooser::end_best_turn(int most, const Turn& turn) {
  best_ = std::min(best_, most);
  best_turn_ = turn;
  fewer_credit_ = std::min(fewer_credit_, 2 * turn.seconds + kTurnSeconds);
  more_credit_ = std::min(more_credit_, turn.seconds);
  if (wins_ == 0) {
    const int rival = pick_rival(most);
    if (rival == 0) return;
    rival_ = rival;
  }
  is_rivals_turn_ = true;
  unsettled_ = kSettleSeconds;
}

void ThreadChooser::end_rival_turn(const Turn& turn) {
  const bool has_fewer = rival_ < best_;
  const double expected = best_turn_.seconds * turn.work / best_turn_.work;
  // The time spent settling was slower by as much. The bound keeps a stall from ending the trials.
  const double wasted = (1 - expected / turn.seconds) * (turn.seconds + kSettleSeconds);
  (has_fewer ? fewer_credit_ : more_credit_) -=
      std::min(wasted, best_turn_.seconds + kSettleSeconds);
  is_rivals_turn_ = false;
  unsettled_ = kSettleSeconds;
  // Fewer threads win a tie, which is the way down past counts that a small job cannot fill.
  wins_ = turn.seconds <= expected * (has_fewer ? 1.01 : 0.98) ? wins_ + 1 : 0;
  if (wins_ == kWinsNeeded) best_ = rival_, wins_ = 0;
}

// The next count to try, or 0 if there is no credit for any.
int ThreadChooser::pick_rival(int most) {
  // Half the threads may take twice as long, so a long iteration is risked only in a long job.
  const bool tries_fewer = best_ > 1 && fewer_credit_ >= best_turn_.seconds;
  const bool tries_more = best_ < most && more_credit_ >= 0;
  if (tries_fewer && (!tries_more || rival_ >= best_))
    return int(std::bit_floor(unsigned(best_ - 1)));
  if (!tries_more) return 0;
  // All the threads may win where a few more do not.
  tries_most_ = !tries_most_;
  return tries_most_ ? most : std::min(2 * best_, most);
}

}  // namespace pyacrl
