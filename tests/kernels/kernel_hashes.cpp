// Runs the native kernels on seeded data and prints a hash of each result, one a line. It needs no
// Python, so that a build for another processor can run under an emulator.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <utility>

#include "floats.h"
#include "instruction_sets.h"
#include "latent.h"
#include "lora.h"
#include "ops.h"
#include "program.h"
#include "quantize.h"
#include "recurrent.h"
#include "sparse.h"

using namespace greenroom::ISA;

namespace {

constexpr int kRows = 300;  // more than one attention segment
constexpr int kWidth = 96, kVocabulary = 403;

// The standard fixes this generator's output, but not that of its distributions.
std::mt19937 generator(1);
float uniform() { return float(generator() >> 8) * 0x1p-23f - 1; }

template <class T>
T* allocate(size_t count) {
  static std::vector<std::unique_ptr<Scratch>> owned;
  T* data = owned.emplace_back(new Scratch)->get<T>(count);
  std::fill_n(data, count, T{});
  return data;
}

// Sizes spread over `octaves` powers of two.
template <class T>
T* random_floats(size_t count, float largest, int octaves = 1) {
  T* data = allocate<T>(count);
  for (size_t i = 0; i < count; ++i) {
    const float value = largest * uniform();
    data[i] = narrow<T>(std::ldexp(value, -int(generator() % octaves)));
  }
  return data;
}

Tensor blank(int width) { return {allocate<float>(kRows * round_up(width, kGroup)), width, false}; }
Tensor random_tensor(int width, float largest = 1) {
  const Tensor tensor = blank(width);
  for (int r = 0; r < kRows; ++r) {
    for (int i = 0; i < width; ++i) tensor.row(r)[i] = largest * uniform();
  }
  return tensor;
}

template <class T>
void report(const std::string& name, const T* data, size_t count) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (size_t i = 0; i < count * sizeof(T); ++i) {
    hash = (hash ^ reinterpret_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
  }
  std::printf("%s %016llx\n", name.c_str(), static_cast<unsigned long long>(hash));
}
void report(const std::string& name, const Tensor& tensor, int rows) {
  report(name, tensor.data, rows * tensor.stride());
}

std::vector<float> random_vector(size_t count) {
  std::vector<float> values(count);
  std::ranges::generate(values, uniform);
  return values;
}

Matrix random_matrix(const std::string& name, int outputs, int inputs) {
  Matrix matrix{&find_format(name), nullptr, outputs, inputs, 0.75f};
  matrix.data = allocate<std::byte>(matrix.panels() * matrix.panel_bytes());
  const size_t count = outputs * inputs;
  const auto halves = [&] {  // subnormal ones among them
    return reinterpret_cast<uint16_t*>(random_floats<Half>(count, 0.02f, 12));
  };
  Unpacked from{nullptr, halves(), halves()};
  if (name == "float32") {
    from.values = random_floats<float>(count, 1);
  } else if (name == "float16") {
    from.values = random_floats<Half>(count, 1, 20);
  } else if (name == "bfloat16") {
    from.values = random_floats<BFloat>(count, 1);
  } else {
    const int highest = (1 << (name[name.find_first_of("4568")] - '0')) - 1;
    uint8_t* codes = allocate<uint8_t>(count);
    for (size_t i = 0; i < count; ++i) codes[i] = generator() & highest;
    // The first two outputs hold the extreme codes, which is where a sum would overflow.
    std::fill_n(std::fill_n(codes, inputs, highest), inputs, 0);
    from.values = codes;
  }
  for (int panel = 0; panel < matrix.panels(); ++panel) matrix.format->pack(matrix, from, panel);
  return matrix;
}

// One sequence, and the means to run ops on some of its positions.
struct Sequence {
  ThreadPool pool{1};
  std::vector<int32_t> tokens, blocks;
  Sampler sampler{7, 1, 0, 0, 1, 0, 1, 0, 0, {}, 0, {}, 3, -1};

  Sequence() : tokens(kRows), blocks(ceil_div(kRows, 16)) {
    for (int32_t& token : tokens) token = generator() % kVocabulary;
    std::iota(blocks.rbegin(), blocks.rend(), 0);
  }
  std::vector<Sampled> run(std::unique_ptr<Op> op, int start, int count, Tensor logits = {}) {
    Program program(pool, kRows, kRows);
    if (op) program.append(std::move(op));
    program.set_logits({logits.data, kVocabulary, false});
    return program.run({{tokens, {blocks}, start, count, logits.data ? count : 0, &sampler}});
  }
  // In memory of its own, with blocks of 16 tokens.
  Store store(Store::Type type, size_t block_bytes) const {
    CacheMemory* memory = allocate<CacheMemory>(1);
    *memory = {int(blocks.size()), 16, allocate<std::byte>(blocks.size() * block_bytes),
               block_bytes};
    return {memory, 0, 0, type};
  }
};

void matrices(Sequence& sequence, const std::string& format) {
  const Matrix gate = random_matrix(format, kVocabulary, kWidth);
  Matrix up = random_matrix(format, kVocabulary, kWidth);
  up.bias = random_floats<float>(round_up(kVocabulary, kPanel), 1);
  const Tensor x = random_tensor(kWidth), y = blank(kVocabulary), embedded = blank(kWidth);
  std::fill_n(x.row(1), kWidth, 1.0f);
  std::fill_n(x.row(2), kWidth, -1.0f);
  std::fill_n(x.row(3), kWidth, 0.0f);
  for (const int rows : {1, 2, 13}) {
    sequence.run(linear_op(x, {}, {{gate, y, {}}}, {}, 1), 0, rows);
    report("product/" + format + "/" + std::to_string(rows), y, rows);
  }
  const Norm norm{random_floats<float>(kWidth, 1), kWidth, 1e-5f};
  sequence.run(linear_op(x, norm, {{gate, y, {}}, {up, y, Gating{}}}, {}, 1), 0, 5);
  report("gated/" + format, y, 5);
  sequence.run(linear_op(x, norm, {{gate, y, {}}, {up, y, Gating{1.7f, 0.1f, 2, 1}}}, {}, 1), 0, 5);
  report("clamped/" + format, y, 5);
  sequence.run(embed_op(gate, 2, embedded), 0, 5);
  report("embed/" + format, embedded, 5);
}

// Rows of two adapters and of none, in one step.
void adapters(Sequence& sequence) {
  static const int32_t ranks[] = {8, 4};
  const Matrix matrix = random_matrix("q8_0", kVocabulary, kWidth);
  Deltas deltas{ranks, nullptr, nullptr, 2, 8, kVocabulary, kWidth};
  deltas.a = random_floats<float>(2 * deltas.a_floats(), 1);
  deltas.b = random_floats<float>(2 * deltas.b_floats(), 1);
  const Tensor x = random_tensor(kWidth), y = blank(kVocabulary);
  const auto run = [&](const std::string& name, std::unique_ptr<Op> op) {
    std::vector<Span> spans;
    for (const auto& [slot, count] : {std::pair(1, 3), {-1, 2}, {0, 21}, {1, 1}}) {
      spans.push_back({sequence.tokens, {}, 0, count, 0, &sequence.sampler});
      spans.back().adapter = slot;
    }
    Program program(sequence.pool, kRows, kRows);
    program.append(std::move(op));
    program.run(spans);
    report("adapted/" + name, y, 27);
  };
  const Norm norm{random_floats<float>(kWidth, 1), kWidth, 1e-5f};
  run("residual",
      adapted_linear_op(x, {}, {{matrix, y, {}}}, {deltas}, random_tensor(kVocabulary), 0.3f, {}));
  run("gated", adapted_linear_op(x, norm, {{matrix, y, {}}, {matrix, y, Gating{}}},
                                 {std::nullopt, deltas}, {}, 1, blank(kVocabulary)));
}

void experts(Sequence& sequence) {
  const auto matrix = [] { return random_matrix("q4_1", kWidth, kWidth); };
  std::vector<Expert> all;
  for (int i = 0; i < 4; ++i) all.push_back({matrix(), matrix(), matrix()});
  const Tensor x = random_tensor(kWidth), router = random_tensor(4), out = blank(kWidth);
  for (const auto scoring : {Routing::kSoftmax, Routing::kSigmoid, Routing::kSqrtSoftplus}) {
    sequence.run(experts_op(x, router, all, {2, true, scoring}, {}, x, 0.5f, out), 0, 9);
    report("experts/" + std::to_string(scoring), out, 9);
  }
}

void attention(Sequence& sequence, const std::string& name, Store::Type type, int window) {
  constexpr int kDim = 24, kHeads = 4, kKvHeads = 2;
  const Tensor q = random_tensor(kHeads * kDim, 3), k = random_tensor(kKvHeads * kDim),
               v = random_tensor(kKvHeads * kDim), rotation = blank(kDim), out = blank(q.width);
  const Store cache =
      sequence.store(type, 16 * kKvHeads * 2 * round_up(kDim, kLanes) * sizeof(float));
  const std::vector<float> frequencies = random_vector(kDim / 2);
  const AttentionShape shape{kHeads, kKvHeads, kDim, window, 0.3f};
  for (const auto& [start, count] : {std::pair{0, kRows - 1}, {kRows - 1, 1}}) {
    sequence.run(rotation_op(frequencies, 1, rotation), start, count);
    sequence.run(attention_op(q, k, v, rotation, shape, cache, out), start, count);
    report("attention/" + name + (count > 1 ? "/prefill" : "/decode"), out, count);
  }
}

void sparse_attention(Sequence& sequence) {
  constexpr int kDim = 24, kHeads = 4, kKvHeads = 2, kBlock = 256, kMost = 16, kPages = 19;
  const Tensor q = random_tensor(kHeads * kDim, 6), k = random_tensor(kKvHeads * kDim),
               v = random_tensor(kKvHeads * kDim), rotation = random_tensor(kDim),
               out = blank(q.width), chosen = blank(kKvHeads * (1 + kMost));
  const int blocks = sequence.blocks.size();
  const size_t half = kBlock * kKvHeads * 2 * round_up(kDim, kLanes) * sizeof(Half);
  const CacheMemory memory{blocks, kBlock, allocate<std::byte>(blocks * 2 * half), 2 * half};
  const Store cache{&memory, 0, 0, Store::kFloat16}, beside{&memory, 0, half, Store::kFloat16};
  const Attended layer{q, rotation, {kHeads, kKvHeads, kDim, 0, 0.3f}, cache};
  const Attended index{v, rotation, {kKvHeads, 1, kDim, 0, 1}, beside};
  const Eviction eviction{allocate<int32_t>(kKvHeads * 2 * kPages), 1, kPages, kPages, 64};
  Reads reads{};
  const auto run = [&](std::unique_ptr<Op> op) { sequence.run(std::move(op), 0, kRows); };
  const auto attend = [&](const std::string& name, RunSelection selection, Part part) {
    run(attend_to_runs_op(layer, selection, part, &reads, out));
    report("sparse/" + name, out, kRows);
  };
  const int prompt_length = std::exchange(sequence.sampler.prompt_length, 280);
  run(writing_attention_op(layer, k, v, Part::kPrompt, out));
  run(select_by_bounds_op(layer, beside, {}, {chosen, 16, 5}));
  attend("quest", {chosen, 16, 5}, Part::kAnswer);
  run(select_by_bounds_op(layer, beside, eviction, {chosen, 4, kMost}));
  attend("rocketkv", {chosen, 4, kMost}, Part::kAnswer);
  run(select_by_index_op(index, k, 1, {chosen, 32, 3}));
  attend("indexed", {chosen, 32, 3}, Part::kAll);
  run(skipping_attention_op(layer, 40, &reads, out));
  report("sparse/skipping", out, kRows);
  sequence.sampler.prompt_length = prompt_length;
}

Entries written(Sequence& sequence, Store::Type type, Tensor x, std::optional<Norm> norm = {},
                std::optional<Turning> turning = {}) {
  const Store store = sequence.store(type, 16 * x.stride() * sizeof(float));
  const Entries entries{store, x.width, 20};
  sequence.run(write_entries_op(x, norm, turning, entries), 0, kRows);
  return entries;
}

void latent_attention(Sequence& sequence, const std::string& name, Store::Type type) {
  constexpr int kRank = 24, kRope = 6, kDim = kRank + kRope, kHeads = 3;
  const Tensor q = random_tensor(kHeads * kRank, 3), rest = random_tensor(kHeads * kRope),
               index_q = random_tensor(kHeads * kDim), weights = random_tensor(kHeads),
               rotation = random_tensor(kRope), chosen = blank(50), out = blank(q.width);
  const Norm norm{random_floats<float>(kGroup, 1), kRank, 1e-6f};
  const Entries entries =
      written(sequence, type, random_tensor(kDim), norm, Turning{rotation, kRank, true});
  const LatentLayer layer{kHeads, 0.3f, random_vector(kHeads), entries, entries};
  sequence.run(select_entries_op(index_q, weights, entries, chosen), 0, kRows);
  sequence.run(latent_attention_op(q, rest, chosen, layer, out), 0, kRows);
  report("latent/" + name, out, kRows);
}

void compression_and_streams(Sequence& sequence) {
  constexpr int kDim = 24, kEvery = 4, kStreams = 4, kWeights = (2 + kStreams) * kStreams;
  const Tensor pooled = blank(kDim), weights = blank(kWeights), out = blank(kStreams * kDim),
               streams = random_tensor(out.width), logits = random_tensor(kWeights, 3);
  const Entries values = written(sequence, Store::kFloat32, random_tensor(2 * kDim)),
                gates = written(sequence, Store::kFloat32, random_tensor(2 * kDim, 3));
  const auto run = [&](const std::string& name, std::unique_ptr<Op> op, Tensor result) {
    sequence.run(std::move(op), 0, kRows);
    report(name, result, kRows);
  };
  run("compress", compress_op(values, gates, random_vector(kEvery * 2 * kDim), kEvery, pooled),
      pooled);
  const std::vector<float> scales = random_vector(kWeights), biases = random_vector(kWeights);
  run("streams/mixing", mixing_op(logits, kStreams, scales, biases, 1e-6f, 20, weights), weights);
  run("streams/read", read_streams_op(streams, weights, pooled), pooled);
  run("streams/write", write_streams_op(streams, weights, pooled, out), out);
}

void recurrence(Sequence& sequence, const std::string& name, bool is_delta, int decays) {
  constexpr int kDim = 16, kHeads = 2, kTaps = 4, kRing = 12, kChannels = (2 + kHeads) * kDim;
  const Tensor x = random_tensor(kChannels, 3), out = blank(kHeads * kDim);
  std::vector<Tensor> inputs{blank(kDim), blank(kDim), blank(out.width)};
  const Store ring = sequence.store(Store::kFloat32, kRing * kChannels * sizeof(float));
  sequence.run(convolve_op(x, random_vector((1 + kTaps) * kChannels), ring, kRing, inputs), 0,
               kRows);
  inputs.push_back(random_tensor(decays, 3));
  if (is_delta) inputs.push_back(random_tensor(kHeads, 3));
  const Recurrence shape{1,
                         kHeads,
                         kDim,
                         kDim,
                         decays > kHeads,
                         {16, 48, 80, 96, 112},
                         8,
                         1e-6f,
                         std::vector(decays, -0.3f),
                         random_vector(decays),
                         random_vector(is_delta ? 0 : kHeads)};
  sequence.run(recur_op(inputs, shape, sequence.store(Store::kFloat32, 8192), out), 0, kRows);
  report("recurrence/" + name, out, kRows);
}

void encoder(Sequence& sequence) {
  constexpr int kOddWidth = 72;  // neither it nor a head is a whole number of vectors
  const Tensor x = random_tensor(kOddWidth, 3), k = random_tensor(kOddWidth),
               v = random_tensor(kOddWidth);
  const std::span<const int32_t> tokens = sequence.tokens;
  const auto run = [&](const std::string& name, auto make, int rows) {
    const Tensor out = blank(kOddWidth);
    Program program(sequence.pool, kRows, 2);
    program.append(make(out));
    program.encode(
        {{tokens, {}, 0, kRows - 7, 1, nullptr, {}, 20}, {tokens, {}, 0, 7, 1, nullptr}});
    report("encoder/" + name, out, rows);
  };
  const Matrix positions = random_matrix("float32", kRows, kOddWidth),
               segments = random_matrix("float32", 2, kOddWidth),
               square = random_matrix("float32", kOddWidth, kOddWidth);
  const float *weight = random_floats<float>(kOddWidth, 1),
              *bias = random_floats<float>(kOddWidth, 1);
  run("places", [&](Tensor out) { return embed_places_op(x, positions, 2, segments, out); }, kRows);
  run("norm", [&](Tensor out) { return layer_norm_op(x, weight, bias, 1e-12f, out); }, kRows);
  run(
      "attention", [&](Tensor out) { return bidirectional_attention_op(x, k, v, 3, 0.3f, out); },
      kRows);
  for (const Activation activation : {Activation::kGelu, Activation::kTanh}) {
    run(
        "activation/" + std::to_string(int(activation)),
        [&](Tensor out) { return linear_op(k, {}, {{square, out, {}, activation}}, {}, 1); },
        kRows);
  }
  for (const Pooling pooling : {Pooling::kFirst, Pooling::kLast, Pooling::kMean, Pooling::kMax}) {
    run(
        "pool/" + std::to_string(int(pooling)),
        [&](Tensor out) { return pool_op(x, pooling, out); }, 2);
  }
}

void sampling(Sequence& sequence, const std::string& name) {
  std::vector<float> results;
  for (const Sampled& s : sequence.run(nullptr, 0, 100, random_tensor(kVocabulary, 4))) {
    const Scores& scores = s.scores.value();
    results.insert(results.end(), {float(s.token), scores.logprob, float(scores.rank)});
    results.insert(results.end(), scores.top_ids.begin(), scores.top_ids.end());
    results.insert(results.end(), scores.top_logprobs.begin(), scores.top_logprobs.end());
  }
  report("sampler/" + name, results.data(), results.size());
}

void rounding(int bits) {
  constexpr int kGroups = 200;
  uint8_t codes[kGroups][kGroup];
  Half scales[kGroups];
  for (int g = 0; g < kGroups; ++g) {
    const float* weights = random_floats<float>(kGroup, std::ldexp(1.0f, g % 50 - 25));
    scales[g] = quantize_group(weights, bits, codes[g]);
  }
  report("codes/" + std::to_string(bits), codes, kGroups);
  report("scales/" + std::to_string(bits), scales, kGroups);
}

}  // namespace

// The arguments are weight formats. With none, it lists the instruction sets that it may use.
int main(int count, char** arguments) {
  if (count == 1) {
    for (const std::string& name : supported_instruction_sets()) std::puts(name.c_str());
    return 0;
  }
  Sequence sequence;
  for (int i = 1; i < count; ++i) matrices(sequence, arguments[i]);
  adapters(sequence);
  experts(sequence);
  attention(sequence, "float32", Store::kFloat32, 0);
  attention(sequence, "float16", Store::kFloat16, 0);
  attention(sequence, "bfloat16-window", Store::kBFloat16, 40);
  attention(sequence, "fp8", Store::kFloat8, 0);
  attention(sequence, "int8", Store::kInt8, 0);
  rounding(4);
  rounding(8);

  Sampler& sampler = sequence.sampler;
  sampling(sequence, "greedy");
  sampler.temperature = 0.8f;
  sampling(sequence, "temperature");
  sampler.top_p = 0.7f;
  sampling(sequence, "top-p");
  sampler.top_k = 20;
  sampler.min_p = 0.1f;
  sampler.repetition_penalty = 1.3f;
  sampler.presence_penalty = sampler.frequency_penalty = 0.2f;
  sampling(sequence, "everything");

  encoder(sequence);
  sparse_attention(sequence);
  latent_attention(sequence, "bfloat16", Store::kBFloat16);
  latent_attention(sequence, "fp8", Store::kFloat8);
  latent_attention(sequence, "int8", Store::kInt8);
  compression_and_streams(sequence);
  recurrence(sequence, "delta", true, 2);
  recurrence(sequence, "delta-by-channel", true, 32);
  recurrence(sequence, "mamba", false, 2);
}
