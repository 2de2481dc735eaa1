// Attention in which every row sees its whole sequence. Nothing is cached: a task copies one head's
// keys and values into pages of its own, and runs the inner loops of paged attention on those.
#include "ops.h"
#include "segment.h"
#include "tiles.h"

namespace greenroom::ISA {
namespace {

// Enough to repay copying the keys, and few enough to share one long sequence among many threads.
constexpr int kQueriesPerTask = 192;

class BidirectionalAttentionOp : public Op {
 public:
  BidirectionalAttentionOp(Tensor q, Tensor k, Tensor v, int heads, float scale, Tensor out)
      : q_(q),
        k_(k),
        v_(v),
        out_(out),
        heads_(heads),
        scale_(scale),
        dim_(q.width / heads),
        padded_dim_(round_up(dim_, kLanes)),
        partial_size_(Partial::size(padded_dim_)) {}

  void run(Step& step) const override {
    std::vector<Task> tasks;
    for (const Span& span : step.spans) {
      const int share = ceil_div(span.count, ceil_div(span.count, kQueriesPerTask));
      for (int head = 0; head < heads_; ++head) {
        for (int done = 0; done < span.count; done += share) {
          tasks.push_back({&span, head, span.first_row + done, std::min(share, span.count - done)});
        }
      }
    }
    step.pool.for_each(tasks.size(), [&](int t) { run_task(tasks[t]); });
  }

 private:
  struct Task {
    const Span* span;
    int head, first_row, rows;
  };

  void run_task(const Task& task) const {
    thread_local Scratch query_scratch, partial_scratch;
    float* queries = query_scratch.get<float>(task.rows * dim_);
    Partial* totals = partial_scratch.get<Partial>((task.rows + kQueryTileRows) * partial_size_);
    Partial* partials = totals + task.rows * partial_size_;
    for (int i = 0; i < task.rows; ++i) {
      const float* query = q_.row(task.first_row + i) + task.head * dim_;
      for (int d = 0; d < dim_; ++d) queries[i * dim_ + d] = query[d] * scale_;
      totals[i * partial_size_].clear(padded_dim_);
    }
    for (int start = 0; start < task.span->count; start += kSegment) {
      const int keys = std::min(kSegment, task.span->count - start);
      const Segment<float> segment = paged(task.span->first_row + start, keys, task.head);
      Visible visible[kQueryTileRows];
      std::fill_n(visible, kQueryTileRows, Visible{0, keys});
      for_each_tile<kQueryTileRows>(task.rows, [&](auto height, int first) {
        segment.template attend<height.value>(queries + first * dim_, visible, partials);
        for (int i = 0; i < height; ++i) {
          totals[(first + i) * partial_size_].merge(partials[i * partial_size_], padded_dim_);
        }
      });
    }
    for (int i = 0; i < task.rows; ++i)
      write(totals[i * partial_size_], task.first_row + i, task.head);
  }

  // One head of some rows in the layout of KvCache, valid until this thread's next call.
  Segment<float> paged(int first_row, int rows, int head) const {
    thread_local Scratch scratch;
    const int pages = ceil_div(rows, kPage), page_size = kPage * padded_dim_;
    float* keys = scratch.get<float>(2 * pages * page_size);
    float* values = keys + pages * page_size;
    // Unused lanes never reach a result, but leftovers in them could be subnormal, and so slow.
    std::fill_n(keys, 2 * pages * page_size, 0.0f);
    for (int t = 0; t < rows; ++t) {
      const float* key = k_.row(first_row + t) + head * dim_;
      float* lane = keys + t / kPage * page_size + t % kPage;
      for (int d = 0; d < dim_; ++d) lane[d * kPage] = key[d];
      std::copy_n(v_.row(first_row + t) + head * dim_, dim_, values + t * padded_dim_);
    }
    Segment<float> segment{{}, pages, dim_, padded_dim_};
    for (int p = 0; p < int(std::size(segment.pages)); ++p) {
      segment.pages[p] = keys + std::min(p, 2 * pages - 1) * page_size;
    }
    return segment;
  }

  void write(Partial& total, int row, int head) const {
    float* out = out_.row(row) + head * dim_;
    const float inverse = 1 / total.weight;
    for (int d = 0; d < dim_; ++d) out[d] = total.sums()[d] * inverse;
    if (head == heads_ - 1) std::fill(out + dim_, out_.row(row + 1), 0.0f);
  }

  Tensor q_, k_, v_, out_;
  int heads_;
  float scale_;
  int dim_, padded_dim_, partial_size_;
};

}  // namespace

std::unique_ptr<Op> bidirectional_attention_op(Tensor q, Tensor k, Tensor v, int heads, float scale,
                                               Tensor out) {
  return std::make_unique<BidirectionalAttentionOp>(q, k, v, heads, scale, out);
}

}  // namespace greenroom::ISA
