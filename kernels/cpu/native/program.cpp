#include "program.h"

#include <algorithm>
#include <stdexcept>

namespace greenroom::ISA {

// Ops index memory with these numbers, so a caller's slip must stop here.
void Program::check(const Span& span) const {
  const Sampler& sampler = *span.sampler;
  const int known = span.tokens.size();
  if (span.start < 0 || span.count < 1 || span.count > known - span.start || span.outputs < 0 ||
      span.outputs > span.count || span.guesses < 0 || span.guesses >= span.count ||
      sampler.prompt_length > known) {
    throw std::out_of_range("a span reaches outside its sequence");
  }
}

// For the sampler. Ops check the tokens that they read.
void Program::check_ids(const Span& span) const {
  const Sampler& sampler = *span.sampler;
  uint32_t highest = 0;
  for (const int32_t id : span.tokens) highest = std::max(highest, uint32_t(id));
  for (const int id : sampler.stop_token_ids) highest = std::max(highest, uint32_t(id));
  for (const auto& [id, bias] : sampler.logit_bias) highest = std::max(highest, uint32_t(id));
  if (highest >= uint32_t(logits_.width))
    throw std::out_of_range("a token id is outside the vocabulary");
}

void Program::lay_out(std::vector<Span> spans) {
  step_.spans = std::move(spans);
  step_.rows.clear();
  step_.output_rows.clear();
  for (Span& span : step_.spans) {
    span.first_row = step_.rows.size();
    for (int i = 0; i < span.count; ++i) {
      if (i >= span.count - span.outputs) step_.output_rows.push_back(step_.rows.size());
      step_.rows.push_back({&span, span.start + i});
    }
  }
  if (step_.rows.size() > max_rows_ || step_.output_rows.size() > max_output_rows_) {
    throw std::out_of_range("a step has more rows than the program was recorded for");
  }
}

void Program::run_part(std::vector<Span> spans, size_t first, size_t end) {
  for (const Span& span : spans) check(span);
  const ThreadPool::Awake awake(step_.pool);
  lay_out(std::move(spans));
  for (size_t i = first; i < end; ++i) ops_.at(i)->run(step_);
}

std::vector<Sampled> Program::run(std::vector<Span> spans, size_t first) {
  for (const Span& span : spans) {
    check(span);
    if (logits_.data) check_ids(span);
    // One that is run in parts leaves its output rows to another process.
    if (!logits_.data && !first && span.outputs) {
      throw std::out_of_range("a pass with no logits has no output rows");
    }
  }
  const ThreadPool::Awake awake(step_.pool);
  lay_out(std::move(spans));
  for (size_t i = first; i < ops_.size(); ++i) ops_[i]->run(step_);
  if (!logits_.data) return {};
  std::vector<Sampled> results(step_.output_rows.size());
  const size_t mask_words = (logits_.width + 31) / 32;
  step_.pool.for_each(results.size(), [&](int r) {
    const auto& [span, position] = step_.rows[step_.output_rows[r]];
    const size_t from_end = size_t(span->start + span->count - position) * mask_words;
    const int32_t* mask =
        from_end <= span->masks.size() ? &*(span->masks.end() - from_end) : nullptr;
    results[r] = span->sampler->next(logits_.row(r), logits_.width, span->tokens, position, mask);
  });
  return results;
}

void Program::encode(std::vector<Span> spans) {
  for (const Span& span : spans) {
    if (span.count < 1) throw std::out_of_range("a sequence is empty");
  }
  const ThreadPool::Awake awake(step_.pool);
  lay_out(std::move(spans));
  for (const auto& op : ops_) op->run(step_);
}

}  // namespace greenroom::ISA
