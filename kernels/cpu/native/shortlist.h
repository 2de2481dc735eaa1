// The highest of a stream of scores, in memory that does not grow with it, and with no sort.
#pragma once

#include <vector>

#include "floats.h"

namespace greenroom::ISA {

// Scores must come in the order of their indices. They stay in it, so ties go to the earliest.
class Shortlist {
 public:
  void reset(int wanted) {
    wanted_ = wanted;
    size_ = 0;
    bar_ = std::numeric_limits<float>::quiet_NaN();  // which is at least as high as nothing
    ranks_.resize(2 * wanted + 4 * kLanes);
    indices_.resize(ranks_.size());
  }

  // Of the indices from `first` on. Only the first `count` lanes are scores.
  INLINE void offer(Floats scores, int first, int count) {
    uint32_t higher = ~lanes_at_least(splat(bar_), scores) & ((1u << count) - 1);
    if (higher == 0) return;
    float values[kLanes];
    store(values, scores);
    for (; higher; higher &= higher - 1) {
      const int lane = std::countr_zero(higher);
      add(rank_of(values[lane]), first + lane);
    }
  }

  void offer(const Shortlist& later) {
    for (int i = 0; i < later.size_; ++i) add(later.ranks_[i], later.indices_[i]);
  }

  void write(void* to) {
    cut();
    std::memcpy(to, indices_.data(), size_ * sizeof(int32_t));
  }

 private:
  // Integers in the order of the floats. NaN is -infinity.
  static int32_t rank_of(float score) {
    const int32_t bits = std::bit_cast<int32_t>(std::isnan(score) ? -kInfinity : score);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
  }

  INLINE void add(int32_t rank, int index) {
    ranks_[size_] = rank;
    indices_[size_] = index;
    if (size_t(++size_) == ranks_.size()) cut();
  }

  int count_from(int32_t rank) const {
    int count = 0;
    for (int i = 0; i < size_; ++i) count += ranks_[i] >= rank;
    return count;
  }

  // Finds the lowest rank that stays by bisection, whose passes are vectorised and never branch.
  __attribute__((noinline)) void cut() {
    if (size_ <= wanted_) return;
    int64_t least = INT32_MIN;
    for (int64_t step = int64_t(1) << 31; step > 0; step /= 2) {
      if (count_from(least + step) >= wanted_) least += step;
    }
    int ties = wanted_ - count_from(least + 1), kept = 0;
    for (int i = 0; i < size_; ++i) {
      const int32_t rank = ranks_[i];
      ranks_[kept] = rank;
      indices_[kept] = indices_[i];
      ties -= rank == least;
      kept += (rank > least) | ((rank == least) & (ties >= 0));
    }
    size_ = kept;
    bar_ =
        least < 0 ? -std::bit_cast<float>(int32_t(-least)) : std::bit_cast<float>(int32_t(least));
  }

  std::vector<int32_t> ranks_, indices_;
  int wanted_ = 0, size_ = 0;
  float bar_ = 0;  // a later score must beat this
};

}  // namespace greenroom::ISA
