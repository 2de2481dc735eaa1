// Choosing a token from a row of logits. kernels/reference/sampler.py is the plain version.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace greenroom::ISA {

// Log-probabilities of the model's own distribution, before penalties and temperature.
struct Scores {
  float logprob;
  int rank;
  std::vector<int> top_ids;
  std::vector<float> top_logprobs;
};

struct Sampled {
  int token;
  std::optional<Scores> scores;
};

struct Sampler {
  uint64_t noise_key;
  int prompt_length;
  float temperature;
  int top_k;  // 0 for no limit
  float top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  int min_tokens;
  std::vector<int> stop_token_ids;
  int logprobs, prompt_logprobs;  // how many alternatives, or -1 for no scores

  // The token that follows `position`: the prompt's own, or else a new one. `logits` is padded to
  // whole vectors, and the padding is overwritten. `mask`, if given, has a bit set for each token
  // that a grammar allows.
  Sampled next(float* logits, int vocab_size, std::span<const int32_t> tokens, int position,
               const int32_t* mask = nullptr) const;
};

}  // namespace greenroom::ISA
