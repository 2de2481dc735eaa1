// Attention of many heads to shared entries. Prefill and decode are the same code.
//
// Each lane is one head, so an entry is read once for sixteen heads, and no sum crosses lanes. A
// row's entries are listed recent ones first, and cut into segments by their count alone. The
// segments' parts merge in order, whether one thread computes them or several.
#include "latent.h"
#include "tiles.h"

namespace greenroom::ISA {
namespace {

constexpr int kRun = 48;  // entries that are widened together, and stay in the processor's cache
constexpr int kShortestSegment = 8 * kRun, kMostSegments = 32;
// With fewer units than this for each thread, their segments become separate tasks.
constexpr int kUnitsPerThread = 4;

// A softmax-weighted sum, not yet divided by its weight. The weights are relative to `peak`.
struct Part {
  Floats* vectors;

  Floats& peak() const { return vectors[0]; }
  Floats& weight() const { return vectors[1]; }
  Floats* sums() const { return vectors + 2; }

  void merge(Part later, int dim) const {
    const Floats highest = max(peak(), later.peak());
    const Floats own = exp_nonpositive(peak() - highest);
    const Floats other = exp_nonpositive(later.peak() - highest);
    peak() = highest;
    weight() = fma(weight(), own, later.weight() * other);
    for (int d = 0; d < dim; ++d) sums()[d] = fma(sums()[d], own, later.sums()[d] * other);
  }
};

// Up to sixteen heads of one row.
struct Unit {
  int row, first_head, heads;
  int recent, count;  // of its entries
  int first_lasting;  // where there is no selection
  int segment_length, segments;
};

class LatentAttentionOp : public Op {
 public:
  LatentAttentionOp(Tensor queries, std::optional<Tensor> rest, std::optional<Tensor> selection,
                    LatentLayer layer, Tensor out)
      : queries_(queries),
        out_(out),
        rest_(rest),
        selection_(selection),
        layer_(std::move(layer)),
        dim_(queries.width / layer_.heads),
        width_(dim_ + (rest ? rest->width / layer_.heads : 0)),
        tiles_(ceil_div(layer_.heads, kLanes)) {}

  void run(Step& step) const override {
    if (layer_.recent) layer_.recent->store.check_tables(step);
    if (layer_.lasting) layer_.lasting->store.check_tables(step);
    const int units = step.rows.size() * tiles_, threads = step.pool.size();
    if (threads > 1 && units < kUnitsPerThread * threads) return run_by_segment(step, units);
    step.pool.for_each(units, [&](int u) {
      thread_local Scratch scratch;
      const Unit unit = plan(step, u);
      const Part total{scratch.get<Floats>(2 * part_size())}, later{total.vectors + part_size()};
      const float* queries = gather_queries(unit);
      for (int s = 0; s < unit.segments; ++s) {
        attend(step, unit, queries, s, s ? later : total);
        if (s) total.merge(later, dim_);
      }
      finish(unit, total);
    });
  }

 private:
  size_t part_size() const { return 2 + dim_; }

  void run_by_segment(Step& step, int units) const {
    std::vector<std::pair<Unit, int>> tasks;
    for (int u = 0; u < units; ++u) {
      const Unit unit = plan(step, u);
      for (int s = 0; s < unit.segments; ++s) tasks.emplace_back(unit, s);
    }
    Floats* memory = step.scratch[0].get<Floats>(tasks.size() * part_size());
    const auto part = [&](int t) { return Part{memory + t * part_size()}; };
    step.pool.for_each(tasks.size(), [&](int t) {
      const auto& [unit, segment] = tasks[t];
      attend(step, unit, gather_queries(unit), segment, part(t));
    });
    step.pool.for_each(tasks.size(), [&](int t) {
      const auto& [unit, segment] = tasks[t];
      if (segment) return;
      for (int s = 1; s < unit.segments; ++s) part(t).merge(part(t + s), dim_);
      finish(unit, part(t));
    });
  }

  Unit plan(const Step& step, int index) const {
    const int row = index / tiles_, head = index % tiles_ * kLanes;
    const int position = step.rows[row].position;
    const int first_token = std::min(position, layer_.first_key);
    const int recent =
        layer_.recent ? std::min(position - first_token, layer_.recent->reach) + 1 : 0;
    const int first = layer_.lasting ? first_token / layer_.lasting->store.every : 0;
    const int lasting = layer_.lasting ? layer_.lasting->complete_at(position) : 0;
    const int count =
        recent + (selection_ ? std::min(lasting, selection_->width) : lasting - first);
    const int length = std::max(kShortestSegment, round_up(ceil_div(count, kMostSegments), kRun));
    const int heads = std::min(kLanes, layer_.heads - head);
    return {row, head, heads, recent, count, first, length, std::max(1, ceil_div(count, length))};
  }

  // As [channel][head].
  const float* gather_queries(const Unit& unit) const {
    thread_local Scratch scratch;
    float* to = scratch.get<float>(width_ * kLanes);
    if (unit.heads < kLanes) std::fill_n(to, width_ * kLanes, 0.0f);
    const auto gather = [&](const Tensor& from, int first, int size) {
      for (int h = 0; h < unit.heads; ++h) {
        const float* head = from.row(unit.row) + (unit.first_head + h) * size;
        for (int c = 0; c < size; ++c) to[(first + c) * kLanes + h] = head[c] * layer_.scale;
      }
    };
    gather(queries_, 0, dim_);
    if (rest_) gather(*rest_, dim_, width_ - dim_);
    return to;
  }

  INLINE void read_entry(const Row& row, const Unit& unit, int item, float* to) const {
    int index = item - unit.recent;
    if (index < 0) return layer_.recent->read(*row.span, row.position + 1 + index, to);
    index =
        selection_ ? read<int32_t>(selection_->row(unit.row) + index) : unit.first_lasting + index;
    layer_.lasting->read(*row.span, index, to);
  }

  __attribute__((flatten)) void attend(const Step& step, const Unit& unit, const float* queries,
                                       int segment, Part part) const {
    thread_local Scratch scratch;
    // An odd number of cache lines, or a run's entries would compete for a few of the cache's sets.
    const size_t stride = round_up(width_, kLanes) | kLanes;
    float* entries = scratch.get<float>(kRun * stride);
    part.peak() = splat(std::numeric_limits<float>::lowest());
    std::fill_n(&part.weight(), 1 + dim_, splat(0.0f));

    const int end = std::min(unit.count, (segment + 1) * unit.segment_length);
    for (int first = segment * unit.segment_length; first < end; first += kRun) {
      const int count = std::min(kRun, end - first);
      for (int i = 0; i < count; ++i) {
        read_entry(step.rows[unit.row], unit, first + i, entries + i * stride);
      }
      alignas(kCacheLine) float scores[kRun][kLanes];
      for_each_tile<kSumsInRegisters>(count, [&](auto height, int i) {
        Floats sums[height.value] = {};
        accumulate(sums, entries + i * stride, stride, 1, queries, width_);
        UNROLL for (int r = 0; r < height.value; ++r) store(scores[i + r], sums[r]);
      });
      const Floats decay = weigh(scores, count, part);
      for_each_tile<kSumsInRegisters>(dim_, [&](auto height, int d) {
        Floats sums[height.value];
        float* own = reinterpret_cast<float*>(part.sums() + d);
        UNROLL for (int r = 0; r < height.value; ++r) sums[r] = load(own + r * kLanes) * decay;
        accumulate(sums, entries + d, 1, stride, scores[0], count);
        UNROLL for (int r = 0; r < height.value; ++r) store(own + r * kLanes, sums[r]);
      });
    }
  }

  // Turns scores into weights, and returns by how much the part's earlier sums shrink.
  static Floats weigh(float (&scores)[kRun][kLanes], int count, Part part) {
    Floats peak = part.peak();
    for (int i = 0; i < count; ++i) peak = max(peak, load(scores[i]));
    const Floats decay = exp_nonpositive(part.peak() - peak);
    Floats total = part.weight() * decay;
    for (int i = 0; i < count; ++i) {
      const Floats weight = exp_nonpositive(load(scores[i]) - peak);
      store(scores[i], weight);
      total = total + weight;
    }
    part.peak() = peak;
    part.weight() = total;
    return decay;
  }

  void finish(const Unit& unit, Part total) const {
    Floats factor = splat(1.0f) / total.weight();
    if (!layer_.sinks.empty()) {
      float sinks[kLanes] = {};
      std::copy_n(&layer_.sinks[unit.first_head], unit.heads, sinks);
      const Floats peak = max(total.peak(), load(sinks));
      const Floats decay = exp_nonpositive(total.peak() - peak);
      factor = decay / fma(total.weight(), decay, exp_nonpositive(load(sinks) - peak));
    }
    if (layer_.log_weights) {
      float peaks[kLanes], weights[kLanes];
      store(peaks, total.peak());
      store(weights, total.weight());
      float* logs = layer_.log_weights->row(unit.row) + unit.first_head;
      for (int h = 0; h < unit.heads; ++h) logs[h] = peaks[h] + std::log(double(weights[h]));
    }
    float* out = out_.row(unit.row);
    for (int d = 0; d < dim_; ++d) {
      float heads[kLanes];
      store(heads, total.sums()[d] * factor);
      for (int h = 0; h < unit.heads; ++h) out[(unit.first_head + h) * dim_ + d] = heads[h];
    }
    if (unit.first_head == 0) std::fill(out + out_.width, out + out_.stride(), 0.0f);
  }

  Tensor queries_, out_;
  std::optional<Tensor> rest_, selection_;
  LatentLayer layer_;
  int dim_, width_, tiles_;
};

}  // namespace

std::unique_ptr<Op> latent_attention_op(Tensor queries, std::optional<Tensor> rest,
                                        std::optional<Tensor> selection, LatentLayer layer,
                                        Tensor out) {
  return std::make_unique<LatentAttentionOp>(queries, rest, selection, std::move(layer), out);
}

}  // namespace greenroom::ISA
