// The ways of choosing runs: by an indexer's scores, or by bounds on each run's keys.
#include <atomic>
#include <numeric>

#include "paged.h"
#include "shortlist.h"

namespace greenroom::ISA {
namespace {

// As in spec/sparsity.py.
constexpr int kShelfRuns = kLanes, kVoters = 32, kLeastChannels = 16;
constexpr int kShelvesAhead = 2;

// Writes the indices of the `most` best scores, in ascending order. NaN is the worst.
int find_best(const float* scores, int count, int most, int32_t* best) {
  if (count <= most) return std::iota(best, best + count, 0), count;
  thread_local Shortlist list;
  list.reset(most);
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) list.offer(load(scores + first), first, kLanes);
  float last[kLanes] = {};
  std::copy(scores + first, scores + count, last);
  list.offer(load(last), first, count - first);
  list.write(best);
  return most;
}

template <class T>
class SelectByIndexOp : public Op {
 public:
  SelectByIndexOp(Attended index, Tensor k, int local, RunSelection selection)
      : index_(index, false), k_(k), local_(local), selection_(selection) {}

  void run(Step& step) const override {
    index_.cache.check_tables(step);
    step.pool.for_each(step.rows.size(), kRowsPerTask,
                       [&](int r) { index_.write_row(step.rows[r], r, k_.row(r), nullptr); });
    const int run = selection_.run, heads = index_.shape.heads;
    std::vector<Unit> units = index_.plan(step, Part::kAll);
    size_t most_runs = 0;
    for (Unit& unit : units) {
      const int runs = ceil_div(step.rows[unit.first_row].position + unit.rows, run);
      if (runs <= selection_.most) unit.end_segment = 0;  // all will be chosen
      most_runs = std::max(most_runs, size_t(runs));
    }
    float* merits = step.scratch[0].get<float>(step.rows.size() * heads * most_runs);
    index_.for_each_segment(step, units, [&](const Unit& unit, int index) {
      score(step, unit, index, merits + unit.first_row * heads * most_runs, most_runs);
    });
    step.pool.for_each(step.rows.size() * heads, [&](int i) {
      float* own = merits + i * most_runs;
      const int runs = step.rows[i / heads].position / run + 1;
      std::fill(own + std::max(0, runs - local_), own + runs, kInfinity);
      selection_.choose(i / heads, i % heads, own, runs);
    });
  }

 private:
  void score(const Step& step, const Unit& unit, int index, float* merits, size_t stride) const {
    thread_local Scratch scratch;
    SegmentScores* scores = scratch.get<SegmentScores>(index_.num_queries(unit));
    index_.score(step, unit, index_.gather_queries(unit), index, scores);
    const int run = selection_.run, start = index * kSegment;
    for (int i = 0; i < index_.num_queries(unit); ++i) {
      const int position = step.rows[unit.first_row].position + i / index_.heads_per_kv;
      const int end = std::clamp(position + 1 - start, 0, kSegment);
      std::fill(scores[i] + end, scores[i] + round_up(end, run), -kInfinity);
      for (int first = 0; first < end; first += run) {
        Floats peaks = splat(-kInfinity);
        for (int t = first; t < first + run; t += kLanes) peaks = max(peaks, load(scores[i] + t));
        merits[i * stride + (start + first) / run] = max_lane(peaks);
      }
    }
  }

  Paged<T> index_;
  Tensor k_;
  int local_;
  RunSelection selection_;
};

template <class T>
class SelectByBoundsOp : public Op {
  using Bound = std::conditional_t<sizeof(T) == 1, Half, T>;

 public:
  SelectByBoundsOp(Attended layer, Store bounds, std::optional<Eviction> eviction,
                   RunSelection selection)
      : layer_(layer),
        bounds_(bounds),
        eviction_(eviction),
        selection_(selection),
        run_(selection.run),
        shelf_tokens_(run_ * kShelfRuns) {
    if (kPage % run_ || bounds.block_size() % shelf_tokens_) {
      throw std::invalid_argument("pages must hold whole runs, and blocks whole shelves");
    }
  }

  void run(Step& step) const override {
    bounds_.check_tables(step);
    // A run's last token is written again whenever any of it is, as after a wrong guess.
    std::vector<const Row*> ends;
    for (const Row& row : step.rows) {
      if (row.position % run_ == run_ - 1) ends.push_back(&row);
    }
    step.pool.for_each(ends.size(), [&](int i) { write_bounds(*ends[i]); });
    if (eviction_) evict(step);
    const std::vector<Unit> units = layer_.plan(step, Part::kAnswer, 1);
    step.pool.for_each(units.size(), [&](int u) { select(step, units[u]); });
  }

 private:
  Bound* shelf_of(const Span& span, int shelf, int kv_head) const {
    const int per_block = bounds_.block_size() / shelf_tokens_;
    const size_t tile = shelf % per_block * layer_.shape.kv_heads + kv_head;
    return bounds_.in_block<Bound>(span, shelf / per_block) + tile * 2 * maxima();
  }
  int maxima() const { return layer_.padded_dim * kShelfRuns; }

  void write_bounds(const Row& row) const {
    const int first = (row.position + 1 - run_) % kPage;
    for (int head = 0; head < layer_.shape.kv_heads; ++head) {
      const T* keys = layer_.keys_of(*row.span, row.position / kPage, head);
      Bound* to = shelf_of(*row.span, row.position / shelf_tokens_, head) +
                  row.position / run_ % kShelfRuns;
      for (int d = 0; d < layer_.dim; ++d) {
        float tokens[kPage];
        store(tokens, apply_scales(load_unscaled(keys + d * kPage), keys, layer_.padded_dim));
        float low = tokens[first], high = low;
        for (int t = first + 1; t < first + run_; ++t) {
          low = std::min(low, tokens[t]);
          high = std::max(high, tokens[t]);
        }
        to[d * kShelfRuns] = narrow<Bound>(low);
        to[d * kShelfRuns + maxima()] = narrow<Bound>(high);
      }
    }
  }

  struct Stages {
    int first_voter, old_shelves, kept_shelves, channels;
  };
  Stages stages_of(const Span& span) const {
    const int64_t length = span.sampler->prompt_length, budget = eviction_->budget;
    const int kept = std::max(1, int(std::sqrt(double(length * budget))));
    const int first_voter = std::max<int>(0, length - kVoters), old = first_voter / shelf_tokens_;
    const int64_t channels = std::max<int64_t>(kLeastChannels, layer_.dim * run_ * budget / kept);
    return {first_voter, old, std::min(old, ceil_div(kept, shelf_tokens_)),
            int(std::min<int64_t>(layer_.dim, channels))};
  }
  int32_t* votes_of(const Span& span, int kv_head) const {
    const size_t index = size_t(span.slot) * layer_.shape.kv_heads + kv_head;
    return eviction_->memory + index * (eviction_->pages + eviction_->shelves);
  }
  int32_t* kept_of(const Span& span, int kv_head) const {
    return votes_of(span, kv_head) + eviction_->pages;
  }

  void evict(Step& step) const {
    std::vector<Unit> voters, closers;
    for (const Span& span : step.spans) {
      const int length = span.sampler->prompt_length, pages = ceil_div(length, kPage);
      const Stages stages = stages_of(span);
      if (span.slot < 0 || span.slot >= eviction_->slots || pages > eviction_->pages) {
        throw std::out_of_range("a slot or a prompt is beyond what the program was recorded for");
      }
      const int end = std::min(length, span.start + span.count);
      for (int position = std::max(span.start, stages.first_voter); position < end; ++position) {
        for (int head = 0; head < layer_.shape.kv_heads; ++head) {
          const int row = span.first_row + position - span.start;
          const Unit unit{row, 1, head, 0, position / kSegment + 1};
          if (position == stages.first_voter) std::fill_n(votes_of(span, head), pages, 0);
          if (stages.kept_shelves < stages.old_shelves) voters.push_back(unit);
          if (position == length - 1) closers.push_back(unit);
        }
      }
    }
    step.pool.for_each(voters.size(), [&](int u) { vote(step, voters[u]); });
    step.pool.for_each(closers.size(), [&](int u) {
      keep(*step.rows[closers[u].first_row].span, closers[u].kv_head);
    });
  }

  // Votes are integers, so their sums do not depend on the order of the rows.
  void vote(const Step& step, const Unit& unit) const {
    thread_local Scratch scratch[2];
    const auto& [span, position] = step.rows[unit.first_row];
    const int heads = layer_.heads_per_kv, pages = position / kPage + 1;
    SegmentScores* scores = scratch[0].get<SegmentScores>(unit.end_segment * heads);
    const float* queries = layer_.gather_queries(unit);
    for (int i = 0; i < unit.end_segment; ++i) {
      layer_.score(step, unit, queries, i, scores + i * heads);
    }
    float* masses = scratch[1].get<float>(pages);
    int32_t* votes = votes_of(*span, unit.kv_head);
    for (int head = 0; head < heads; ++head) {
      const auto page = [&](int p) {
        return scores[p / kSegmentPages * heads + head] + p % kSegmentPages * kPage;
      };
      std::fill(page(pages - 1) + position % kPage + 1, page(pages - 1) + kPage, -kInfinity);
      Floats peaks = splat(-kInfinity);
      for (int p = 0; p < pages; ++p) peaks = max(peaks, load(page(p)));
      const Floats peak = splat(max_lane(peaks));
      float total = 0;
      for (int p = 0; p < pages; ++p) {
        total += masses[p] = sum_lanes(exp_nonpositive(load(page(p)) - peak));
      }
      const float worth = float((1 << 30) / (kVoters * heads)) / std::max(1.0f, total);
      for (int p = 0; p < pages; ++p) {
        std::atomic_ref(votes[p]).fetch_add(int32_t(masses[p] * worth), std::memory_order_relaxed);
      }
    }
  }

  void keep(const Span& span, int kv_head) const {
    const Stages stages = stages_of(span);
    const int32_t* votes = votes_of(span, kv_head);
    const int pages = shelf_tokens_ / kPage;
    std::vector<float> merits(stages.old_shelves, kInfinity);
    for (int shelf = 1; shelf < stages.old_shelves; ++shelf) {
      merits[shelf] = *std::max_element(votes + shelf * pages - 1, votes + (shelf + 1) * pages + 1);
    }
    find_best(merits.data(), stages.old_shelves, stages.kept_shelves, kept_of(span, kv_head));
  }

  struct Term {
    int offset;  // in a shelf
    float weight;
  };
  // A run's merit is the sum of these terms.
  void find_terms(const Unit& unit, int channels, std::vector<Term>& terms) const {
    const int dim = layer_.dim;
    const float* queries = layer_.gather_queries(unit);
    std::vector<float> below(dim), above(dim), sizes(dim);
    for (int i = 0; i < layer_.heads_per_kv; ++i) {
      for (int d = 0; d < dim; ++d) {
        below[d] += std::min(queries[i * dim + d], 0.0f);
        above[d] += std::max(queries[i * dim + d], 0.0f);
      }
    }
    if (!eviction_) {
      for (int d = 0; d < dim; ++d) terms.push_back({d * kShelfRuns, below[d]});
      for (int d = 0; d < dim; ++d) terms.push_back({d * kShelfRuns + maxima(), above[d]});
      return;
    }
    for (int d = 0; d < dim; ++d) sizes[d] = above[d] - below[d];
    std::vector<int32_t> largest(channels);
    find_best(sizes.data(), dim, channels, largest.data());
    for (const int d : largest) {
      const float sum = above[d] + below[d];
      terms.push_back({d * kShelfRuns + (sum < 0 ? 0 : maxima()), sum});
    }
  }

  void select(const Step& step, const Unit& unit) const {
    thread_local Scratch scratch;
    const Span& span = *step.rows[unit.first_row].span;
    const int position = step.rows[unit.first_row].position;
    const Stages stages = eviction_ ? stages_of(span) : Stages{};
    const int32_t* kept = eviction_ ? kept_of(span, unit.kv_head) : nullptr;
    const int evicted = stages.old_shelves - stages.kept_shelves;
    const auto shelf_at = [&](int i) {
      return i < stages.kept_shelves ? std::min(kept[i], stages.old_shelves) : i + evicted;
    };
    const int runs = position / run_ + 1 - evicted * kShelfRuns;
    const int shelves = ceil_div(runs, kShelfRuns);

    float* merits = scratch.get<float>(shelves * kShelfRuns);
    if (runs > selection_.most) {
      std::vector<Term> terms;
      find_terms(unit, stages.channels, terms);
      for (int i = 0; i < shelves; ++i) {
        const int later = shelf_at(std::min(i + kShelvesAhead, shelves - 1));
        store(merits + i * kShelfRuns, merits_of(shelf_of(span, shelf_at(i), unit.kv_head), terms,
                                                 shelf_of(span, later, unit.kv_head)));
      }
      // The newest run has no bounds yet. It, the page before it and the first are always chosen.
      merits[0] = kInfinity;
      std::fill(merits + std::max(0, runs - 1 - kPage / run_), merits + runs, kInfinity);
    }
    int32_t* chosen = selection_.choose(unit.first_row, unit.kv_head, merits, runs);
    for (int i = 1; i <= chosen[0]; ++i) {
      chosen[i] = shelf_at(chosen[i] / kShelfRuns) * kShelfRuns + chosen[i] % kShelfRuns;
    }
  }

  static Floats merits_of(const Bound* shelf, const std::vector<Term>& terms, const Bound* ahead) {
    Floats sums = splat(0.0f);
    for (const auto& [offset, weight] : terms) {
      __builtin_prefetch(ahead + offset, 0, 3);
      sums = fma(load(shelf + offset), splat(weight), sums);
    }
    return sums;
  }

  Paged<T> layer_;
  Store bounds_;
  std::optional<Eviction> eviction_;
  RunSelection selection_;
  int run_, shelf_tokens_;
};

}  // namespace

int32_t* RunSelection::choose(int row, int kv_head, const float* scores, int count) const {
  int32_t* chosen = of(row, kv_head);
  chosen[0] = find_best(scores, count, most, chosen + 1);
  return chosen;
}

std::unique_ptr<Op> select_by_index_op(Attended index, Tensor k, int local,
                                       RunSelection selection) {
  if (selection.run % kPage || kSegment % selection.run) {
    throw std::invalid_argument("a run must be whole pages, and a segment whole runs");
  }
  return index.cache.make<SelectByIndexOp>(index, k, local, selection);
}

std::unique_ptr<Op> select_by_bounds_op(Attended layer, Store bounds,
                                        std::optional<Eviction> eviction, RunSelection selection) {
  return layer.cache.make<SelectByBoundsOp>(layer, bounds, eviction, selection);
}

}  // namespace greenroom::ISA
