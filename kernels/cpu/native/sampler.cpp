#include "sampler.h"

#include "floats.h"
#include "step.h"

namespace greenroom::ISA {
namespace {

using Logits = std::span<const float>;  // a whole number of vectors, padded with -infinity

struct Candidate {
  float logit;
  int id;

  // Likelier tokens sort first, and ties go to the lowest id.
  bool operator<(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};
using Candidates = std::vector<Candidate>;

// Calls f(id) in order for the logits that reach `floor`, which f may raise on the way.
template <class F>
INLINE void for_each_at_least(Logits logits, const float& floor, F f) {
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    for (uint32_t lanes = lanes_at_least(load(&logits[i]), splat(floor)); lanes;
         lanes &= lanes - 1) {
      f(int(i) + std::countr_zero(lanes));
    }
  }
}

Candidate likeliest(Logits logits) {
  Floats peaks = splat(-kInfinity);
  for (size_t i = 0; i < logits.size(); i += kLanes) peaks = max(load(&logits[i]), peaks);
  const float peak = max_lane(peaks);
  // With nothing above -infinity, the search would find the padding.
  for (size_t i = 0; peak > -kInfinity && i < logits.size(); i += kLanes) {
    if (const uint32_t lanes = lanes_at_least(load(&logits[i]), splat(peak))) {
      return {peak, int(i) + std::countr_zero(lanes)};
    }
  }
  return {peak, 0};
}

// The best `count` that reach `floor`, unordered. The floor rises as better ones turn up, so
// nearly all of the vocabulary is passed over sixteen at a time.
void keep_best(Logits logits, size_t count, float floor, Candidates& kept) {
  kept.clear();
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + (count - 1), kept.end());
    kept.resize(count);
    floor = kept.back().logit;
  };
  for_each_at_least(logits, floor, [&](int id) {
    kept.push_back({logits[id], id});
    if (kept.size() >= 2 * count + kLanes) trim();
  });
  if (kept.size() > count) trim();
}

// Unnormalised probabilities: 1 for the likeliest token.
struct Weigher {
  float peak, inverse_temperature;

  INLINE Floats operator()(Floats logits) const {
    return exp_nonpositive((logits - splat(peak)) * splat(inverse_temperature));
  }
  INLINE float operator()(const Candidate& c) const { return (*this)(splat(c.logit)).part[0][0]; }
  float logit_of(double weight) const {
    return peak + float(std::log(weight)) / inverse_temperature;
  }

  double total(Logits logits, float floor) const {
    // Short runs are summed as floats, and the runs as doubles, or small weights would be lost.
    constexpr size_t kRun = 32 * kLanes;
    double sum = 0;
    for (size_t start = 0; start < logits.size(); start += kRun) {
      Floats sums = splat(0.0f);
      for (size_t i = start; i < std::min(start + kRun, logits.size()); i += kLanes) {
        const auto drop = [floor](auto x) { return x >= floor ? x : -kInfinity - FloatRegister{}; };
        sums = sums + (*this)(lanewise(drop, load(&logits[i])));
      }
      sum += sum_lanes(sums);
    }
    return sum;
  }

  template <class Iterator>
  double total(Iterator begin, Iterator end) const {
    double sum = 0;
    for (; begin != end; ++begin) sum += (*this)(*begin);
    return sum;
  }
};

// Keeps the fewest best candidates whose weights reach `mass`, by bisection instead of sorting.
void keep_nucleus(Candidates& candidates, const Weigher& weigh, double mass) {
  auto low = candidates.begin(), high = candidates.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    if (const double better = weigh.total(low, middle); better >= mass) {
      high = middle;
    } else {
      mass -= better;
      low = middle;
    }
  }
  candidates.erase(high, candidates.end());
}

// Gumbel-max as a race: token i finishes at Exponential(1) / weight_i, and the first one wins.
class Race {
 public:
  Race(uint64_t key, int position) {
    key += 0x9e3779b97f4a7c15 * (uint64_t(position) + 1);
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    key_ = key ^ key >> 31;
  }

  void enter(int id, float weight) {
    const double uniform = (noise(uint32_t(id)) + 0.5) * 0x1p-32;
    if (uniform > best_time_ * weight) return;  // the time is at least uniform / weight
    const double time = -std::log1p(-uniform) / weight;
    if (time < best_time_ || (time == best_time_ && id < winner_)) {
      best_time_ = time;
      winner_ = id;
    }
  }

  // Enters every token that reaches `floor`. The same bound rules out sixteen at a time.
  void enter_all(Logits logits, const Weigher& weigh, float floor) {
    for (size_t i = 0; i < logits.size(); i += kLanes) {
      const Floats weights = weigh(load(&logits[i]));
      const Ints rounded_down =
          lanewise([&](auto id) { return IntRegister(noise(WordRegister(id)) >> 8); },
                   lane_numbers() + splat(int32_t(i)));
      const Floats limit = weights * splat(float(best_time_ * 0x1.001p24));
      uint32_t lanes = lanes_at_least(limit, to_floats(rounded_down));
      for (; lanes; lanes &= lanes - 1) {
        const int id = int(i) + std::countr_zero(lanes);
        if (logits[id] >= floor) enter(id, weigh(Candidate{logits[id], id}));
      }
    }
  }

  int winner() const { return winner_; }

 private:
  template <class Word>
  INLINE Word noise(Word id) const {
    const auto mix = [](Word x) {
      x = (x ^ x >> 16) * 0x85ebca6bu;
      x = (x ^ x >> 13) * 0xc2b2ae35u;
      return x ^ x >> 16;
    };
    return mix(mix(id ^ uint32_t(key_)) + uint32_t(key_ >> 32));
  }

  uint64_t key_;
  double best_time_ = 1e30;
  int winner_ = 0;
};

constexpr float kLowest = std::numeric_limits<float>::lowest();

int draw(const Sampler& sampler, Logits logits, int position) {
  const Candidate best = likeliest(logits);
  if (sampler.temperature == 0 || !std::isfinite(best.logit)) return best.id;
  const Weigher weigh{best.logit, 1 / sampler.temperature};
  float floor = std::max(kLowest, weigh.logit_of(sampler.min_p));
  Race race(sampler.noise_key, position);
  race.enter(best.id, 1);
  if (sampler.top_k == 0 && sampler.top_p >= 1) {
    race.enter_all(logits, weigh, floor);
    return race.winner();
  }
  thread_local Candidates candidates;
  double total;
  if (sampler.top_k > 0) {
    keep_best(logits, sampler.top_k, floor, candidates);
    total = weigh.total(candidates.begin(), candidates.end());
  } else {
    total = weigh.total(logits, floor);
    // Tokens lighter than this cannot add up to what the nucleus leaves out.
    floor = std::max(floor, weigh.logit_of((1 - sampler.top_p) * total / logits.size()));
    keep_best(logits, logits.size(), floor, candidates);
  }
  if (sampler.top_p < 1) keep_nucleus(candidates, weigh, sampler.top_p * total);
  for (const Candidate& candidate : candidates) race.enter(candidate.id, weigh(candidate));
  return race.winner();
}

void apply_mask(std::span<float> logits, const int32_t* mask) {
  const Ints lane_bits = lanewise([](auto lane) { return 1 << lane; }, lane_numbers());
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    const int32_t bits = mask[i / 32] >> (i % 32);
    const auto keep = [bits](auto x, auto bit) {
      return bit & bits ? x : -kInfinity - FloatRegister{};
    };
    store(&logits[i], lanewise(keep, load(&logits[i]), lane_bits));
  }
}

// The logits after bias, penalties and mask: a copy, if any applies, since scores need the
// originals.
Logits adjust(const Sampler& s, Logits logits, std::span<const int32_t> history,
              const int32_t* mask) {
  const auto generated = history.subspan(s.prompt_length);
  const bool too_early = int(generated.size()) < s.min_tokens;
  const bool counts_repeats = s.presence_penalty != 0 || s.frequency_penalty != 0;
  if (s.logit_bias.empty() && !too_early && !counts_repeats && s.repetition_penalty == 1 && !mask) {
    return logits;
  }
  thread_local std::vector<float> adjusted;
  thread_local std::vector<int> counts;  // all zero between uses
  adjusted.assign(logits.begin(), logits.end());
  counts.resize(logits.size());
  const auto for_each_distinct = [&](std::span<const int32_t> ids, auto f) {
    for (const int id : ids) ++counts[id];
    for (const int id : ids) {
      if (const int count = std::exchange(counts[id], 0)) f(adjusted[id], count);
    }
  };
  for (const auto& [id, bias] : s.logit_bias) adjusted[id] += bias;
  if (s.repetition_penalty != 1) {
    for_each_distinct(history, [&](float& logit, int) {
      logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    });
  }
  if (counts_repeats) {
    for_each_distinct(generated, [&](float& logit, int count) {
      logit -= s.frequency_penalty * count + s.presence_penalty;
    });
  }
  if (mask) apply_mask(adjusted, mask);
  if (too_early) {
    const Candidate best = mask ? likeliest(adjusted) : Candidate{};
    for (const int id : s.stop_token_ids) adjusted[id] = -kInfinity;
    // A grammar that has ended outranks min_tokens.
    if (mask && likeliest(adjusted).logit == -kInfinity) adjusted[best.id] = best.logit;
  }
  return adjusted;
}

Scores score(Logits logits, int token, int alternatives) {
  const float peak = likeliest(logits).logit;
  const float log_total = std::log(Weigher{peak, 1}.total(logits, kLowest));
  Scores scores{logits[token] - peak - log_total, 1, {}, {}};
  const Candidate own{logits[token], token};
  for_each_at_least(logits, own.logit,
                    [&](int id) { scores.rank += Candidate{logits[id], id} < own; });
  if (alternatives == 0) return scores;
  thread_local Candidates best;
  keep_best(logits, alternatives, kLowest, best);
  std::sort(best.begin(), best.end());
  for (const auto& [logit, id] : best) {
    scores.top_ids.push_back(id);
    scores.top_logprobs.push_back(logit - peak - log_total);
  }
  return scores;
}

}  // namespace

Sampled Sampler::next(float* row, int vocab_size, std::span<const int32_t> tokens, int position,
                      const int32_t* mask) const {
  const size_t padded = round_up(vocab_size, kLanes);
  std::fill(row + vocab_size, row + padded, -kInfinity);
  const Logits logits(row, padded);
  const int following = position + 1;
  const bool in_prompt = following < prompt_length;
  const int token =
      in_prompt ? tokens[following]
                : draw(*this, adjust(*this, logits, tokens.first(following), mask), following);
  const int alternatives = in_prompt ? prompt_logprobs : logprobs;
  if (alternatives < 0) return {token, {}};
  return {token, score(logits, token, alternatives)};
}

}  // namespace greenroom::ISA
