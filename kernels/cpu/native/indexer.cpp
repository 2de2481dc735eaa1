// Scores every entry for every row, and selects the best. No row's scores are ever held at once.
//
// Each lane is one entry. A selection does not depend on how its entries are shared among threads.
#include "latent.h"
#include "shortlist.h"
#include "tiles.h"

namespace greenroom::ISA {
namespace {

constexpr int kRowsPerUnit = 32;      // which share the work of widening and transposing entries
constexpr int kChunk = 4 * kLanes;    // entries that are transposed together
constexpr int kShortestShare = 1024;  // of a unit's entries, for one task

// Consecutive rows of one span.
struct Unit {
  int first_row, rows;
};

class SelectOp : public Op {
 public:
  SelectOp(Tensor queries, Tensor weights, Entries entries, Tensor out)
      : queries_(queries), weights_(weights), out_(out), entries_(entries) {}

  void run(Step& step) const override {
    entries_.store.check_tables(step);
    std::vector<Unit> units;
    for (const Span& span : step.spans) {
      int row = span.first_row;
      const int end = row + span.count;
      for (; row < end && visible(step, row) <= out_.width; ++row) {  // these need no scores
        for (int32_t i = 0; i < visible(step, row); ++i)
          std::memcpy(out_.row(row) + i, &i, sizeof i);
      }
      for (; row < end; row += kRowsPerUnit)
        units.push_back({row, std::min(kRowsPerUnit, end - row)});
    }
    if (units.empty()) return;

    const int threads = step.pool.size();
    const int shares = threads == 1 ? 1 : ceil_div(2 * threads, units.size());
    std::vector<std::vector<Shortlist>> waiting(shares > 1 ? units.size() * shares : 0);
    step.pool.for_each(units.size() * shares, [&](int t) {
      thread_local std::vector<Shortlist> own;
      const Unit& unit = units[t / shares];
      const int count = visible(step, unit.first_row + unit.rows - 1);
      const int length = std::max(kShortestShare, ceil_div(count, shares));
      const int begin = t % shares * length, end = std::min(count, begin + length);
      if (begin >= end) return;
      scan(step, unit, begin, end, shares > 1 ? waiting[t] : own);
      for (int r = 0; shares == 1 && r < unit.rows; ++r) own[r].write(out_.row(unit.first_row + r));
    });
    if (shares == 1) return;
    step.pool.for_each(units.size(), [&](int u) {
      auto* lists = &waiting[u * shares];
      for (int r = 0; r < units[u].rows; ++r) {
        for (int s = 1; s < shares && !lists[s].empty(); ++s) lists[0][r].offer(lists[s][r]);
        lists[0][r].write(out_.row(units[u].first_row + r));
      }
    });
  }

 private:
  int visible(const Step& step, int row) const {
    return entries_.complete_at(step.rows[row].position);
  }

  __attribute__((flatten)) void scan(const Step& step, const Unit& unit, int begin, int end,
                                     std::vector<Shortlist>& lists) const {
    thread_local Scratch scratch;
    const int dim = entries_.width;
    float *keys = scratch.get<float>(kChunk * dim + entries_.padded()),
          *entry = keys + kChunk * dim;
    std::fill_n(keys, kChunk * dim, 0.0f);
    if (int(lists.size()) < unit.rows) lists.resize(unit.rows);
    int ends[kRowsPerUnit];
    for (int r = 0; r < unit.rows; ++r) {
      lists[r].reset(out_.width);
      ends[r] = std::min(end, visible(step, unit.first_row + r));
    }
    for (int first = begin; first < end; first += kChunk) {
      for (int i = 0; i < std::min(kChunk, end - first); ++i) {
        entries_.read(*step.rows[unit.first_row].span, first + i, entry);
        float* lane = keys + i / kLanes * kLanes * dim + i % kLanes;
        for (int c = 0; c < dim; ++c) lane[c * kLanes] = entry[c];
      }
      for (int r = 0; r < unit.rows; ++r) {
        for (int i = 0; i < std::min(kChunk, ends[r] - first); i += kLanes) {
          const Floats scores = score(unit.first_row + r, keys + i * dim);
          lists[r].offer(scores, first + i, std::min(kLanes, ends[r] - first - i));
        }
      }
    }
  }

  // `keys` is [channel][entry].
  INLINE Floats score(int row, const float* keys) const {
    const int dim = entries_.width, heads = weights_.width;
    const float *queries = queries_.row(row), *weights = weights_.row(row);
    Floats total = splat(0.0f);
    for (int h = 0; h < heads; h += kSumsInRegisters) {
      with_height<kSumsInRegisters>(std::min(kSumsInRegisters, heads - h), [&](auto height) {
        Floats sums[height.value] = {};
        accumulate(sums, queries + h * dim, dim, 1, keys, dim);
        UNROLL for (int r = 0; r < height.value; ++r) {
          total = fma(max(sums[r], splat(0.0f)), splat(weights[h + r]), total);
        }
      });
    }
    return total;
  }

  Tensor queries_, weights_, out_;
  Entries entries_;
};

}  // namespace

std::unique_ptr<Op> select_entries_op(Tensor queries, Tensor weights, Entries entries, Tensor out) {
  return std::make_unique<SelectOp>(queries, weights, entries, out);
}

}  // namespace greenroom::ISA
