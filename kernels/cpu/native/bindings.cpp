// The Python module.
#include "bindings.h"

#include <deque>

#include "instruction_sets.h"
#include "ops.h"
#include "quantize.h"

namespace greenroom::ISA {
namespace {

size_t packed_bytes(std::string_view format, int outputs, int inputs) {
  const Matrix matrix{&find_format(format), nullptr, outputs, inputs};
  return matrix.panels() * matrix.panel_bytes();
}

void pack(ThreadPool& pool, const Matrix& matrix, Array values, OptionalArray scales,
          OptionalArray minimums) {
  const Format& format = *matrix.format;
  const auto per_scale = [&](const OptionalArray& array) {
    const size_t count =
        size_t(matrix.outputs) * matrix.groups() * kGroup / format.inputs_per_scale;
    return bytes_of<uint16_t>(array.value(), count * sizeof(Half));
  };
  const Unpacked from{
      bytes_of<void>(values, size_t(matrix.outputs) * matrix.inputs * format.value_bytes),
      format.inputs_per_scale ? per_scale(scales) : nullptr,
      format.has_minimums ? per_scale(minimums) : nullptr};
  const nb::gil_scoped_release released;
  const ThreadPool::Awake awake(pool);
  pool.for_each(matrix.panels(), [&](int panel) { format.pack(matrix, from, panel); });
}

template <class T>
void quantize(ThreadPool& pool, Array values, int bits, Array codes, Array scales) {
  const size_t groups = values.size() / kGroup;
  const T* from = bytes_of<T>(values, groups * kGroup * sizeof(T));
  auto* to_codes = bytes_of<uint8_t>(codes, groups * kGroup);
  auto* to_scales = bytes_of<Half>(scales, groups * sizeof(Half));
  const nb::gil_scoped_release released;
  const ThreadPool::Awake awake(pool);
  pool.for_each(groups, 1024, [&](size_t g) {
    to_scales[g] = quantize_group(from + g * kGroup, bits, to_codes + g * kGroup);
  });
}

// Borrows an array('i') for the length of a step. Python cannot resize it meanwhile.
class BorrowedInts {
 public:
  explicit BorrowedInts(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE) != 0) throw nb::python_error();
  }
  BorrowedInts(const BorrowedInts&) = delete;
  ~BorrowedInts() { PyBuffer_Release(&view_); }
  std::span<const int32_t> get() const {
    return {static_cast<const int32_t*>(view_.buf), view_.len / sizeof(int32_t)};
  }

 private:
  Py_buffer view_;
};

// From kernels.backend.Span tuples. They are valid while `borrowed` is.
std::vector<Span> borrow_spans(nb::list from, std::deque<BorrowedInts>& borrowed) {
  static const nb::handle tokens_name = PyUnicode_InternFromString("tokens"),
                          tables_name = PyUnicode_InternFromString("block_tables"),
                          sampler_name = PyUnicode_InternFromString("sampler"),
                          masks_name = PyUnicode_InternFromString("masks"),
                          guesses_name = PyUnicode_InternFromString("num_guesses"),
                          slot_name = PyUnicode_InternFromString("slot"),
                          adapter_name = PyUnicode_InternFromString("adapter"),
                          remembered_name = PyUnicode_InternFromString("first_remembered");
  std::vector<Span> spans;
  for (const nb::handle item : from) {
    const auto fields = nb::cast<nb::tuple>(item);
    const nb::object sequence = fields[0];
    Span span{borrowed.emplace_back(sequence.attr(tokens_name)).get(),
              {},
              nb::cast<int>(fields[1]),
              nb::cast<int>(fields[2]),
              nb::cast<int>(fields[3]),
              &nb::cast<const Sampler&>(sequence.attr(sampler_name))};
    for (const nb::handle table : nb::cast<nb::list>(sequence.attr(tables_name))) {
      span.block_tables.push_back(borrowed.emplace_back(table).get());
    }
    if (const nb::object masks = sequence.attr(masks_name); !masks.is_none()) {
      span.masks = borrowed.emplace_back(masks).get();
    }
    span.guesses = nb::cast<int>(sequence.attr(guesses_name));
    span.slot = nb::cast<int>(sequence.attr(slot_name));
    span.first_remembered = nb::cast<int>(sequence.attr(remembered_name));
    span.adapter = nb::cast<int>(sequence.attr(adapter_name));
    spans.push_back(std::move(span));
  }
  return spans;
}

void run_part(Program& program, nb::list from, size_t first, size_t end) {
  std::deque<BorrowedInts> borrowed;
  std::vector<Span> spans = borrow_spans(from, borrowed);
  const nb::gil_scoped_release released;
  program.run_part(std::move(spans), first, end);
}

// Returns each output row's token, and scores by row.
nb::tuple run(Program& program, nb::list from, size_t first) {
  std::deque<BorrowedInts> borrowed;
  std::vector<Span> spans = borrow_spans(from, borrowed);
  std::vector<Sampled> results;
  {
    const nb::gil_scoped_release released;
    results = program.run(std::move(spans), first);
  }
  nb::list tokens;
  nb::dict scores;
  for (size_t row = 0; row < results.size(); ++row) {
    tokens.append(results[row].token);
    if (const auto& s = results[row].scores) {
      scores[nb::int_(row)] = nb::make_tuple(s->logprob, s->rank, s->top_ids, s->top_logprobs);
    }
  }
  return nb::make_tuple(tokens, scores);
}

// Takes the sequences of kernels.backend.Executor.encode.
void encode(Program& program,
            const std::vector<std::pair<std::vector<int32_t>, std::optional<int>>>& sequences) {
  std::vector<Span> spans;
  for (const auto& [tokens, second_segment] : sequences) {
    spans.push_back({tokens, {}, 0, int(tokens.size()), 1, nullptr});
    if (second_segment) spans.back().second_segment = *second_segment;
  }
  const nb::gil_scoped_release released;
  program.encode(std::move(spans));
}

void record_layer_norm(Program& program, Tensor x, Array weight, Array bias, float epsilon,
                       Tensor out) {
  const size_t bytes = x.width * sizeof(float);
  program.append(
      layer_norm_op(x, bytes_of<float>(weight, bytes), bytes_of<float>(bias, bytes), epsilon, out));
}

void bind_weights(nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, std::string_view format, Array data, int outputs, int inputs,
             float multiplier, OptionalArray bias) {
            new (self) Matrix{
                &find_format(format),
                bytes_of<std::byte>(data, packed_bytes(format, outputs, inputs)),
                outputs,
                inputs,
                multiplier,
                bias ? bytes_of<float>(*bias, round_up(outputs, kPanel) * sizeof(float)) : nullptr};
          },
          "format"_a, "data"_a, "outputs"_a, "inputs"_a, "multiplier"_a, "bias"_a.none());
  nb::class_<Norm>(m, "Norm").def("__init__", [](Norm* self, Array weight, float epsilon) {
    new (self)
        Norm{bytes_of<float>(weight, weight.size() * sizeof(float)), int(weight.size()), epsilon};
  });
  nb::class_<Expert>(m, "Expert").def(nb::init<Matrix, Matrix, Matrix>());
  nb::class_<Gating>(m, "Gating").def(nb::init<float, float, float, float>());
  nb::enum_<Routing::Scoring>(m, "Scoring")
      .value("softmax", Routing::kSoftmax)
      .value("sigmoid", Routing::kSigmoid)
      .value("sqrt_softplus", Routing::kSqrtSoftplus);
  nb::class_<Routing>(m, "Routing")
      .def(nb::init<int, bool, Routing::Scoring, std::vector<float>, int, int>());
  m.def("packed_bytes", packed_bytes);
  m.def("pack", pack, "pool"_a, "matrix"_a, "values"_a, "scales"_a.none(), "minimums"_a.none());
  m.def("quantize_float32", quantize<float>);
  m.def("quantize_float16", quantize<Half>);
  m.def("quantize_bfloat16", quantize<BFloat>);
}

void bind_program(nb::module_& m) {
  nb::class_<Tensor>(m, "Tensor")
      .def("__init__", [](Tensor* self, Array data, size_t rows, int width, bool output_rows_only) {
        const size_t bytes = rows * round_up(width, kGroup) * sizeof(float);
        new (self) Tensor{bytes_of<float>(data, bytes), width, output_rows_only};
      });
  nb::enum_<Store::Type>(m, "KvType")
      .value("float32", Store::kFloat32)
      .value("float16", Store::kFloat16)
      .value("bfloat16", Store::kBFloat16)
      .value("fp8", Store::kFloat8)
      .value("int8", Store::kInt8);
  nb::class_<CacheMemory>(m, "CacheMemory")
      .def(nb::init<int, int>())
      .def("bind", [](CacheMemory& self, Array data, size_t block_bytes) {
        self.data = bytes_of<std::byte>(data, self.num_blocks * block_bytes);
        self.block_bytes = block_bytes;
      });
  nb::class_<Store>(m, "Store")
      .def(nb::init<const CacheMemory*, int, size_t, Store::Type, int, int>());
  nb::class_<AttentionShape>(m, "AttentionShape")
      .def(nb::init<int, int, int, int, float, std::vector<float>, int, bool, bool>());
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("gelu", Activation::kGelu)
      .value("tanh", Activation::kTanh);
  nb::enum_<Pooling>(m, "Pooling")
      .value("first", Pooling::kFirst)
      .value("last", Pooling::kLast)
      .value("mean", Pooling::kMean)
      .value("max", Pooling::kMax);
  nb::class_<Projection>(m, "Projection")
      .def(nb::init<Matrix, Tensor, std::optional<Gating>, Activation>(), "matrix"_a, "out"_a,
           "gating"_a.none(), "activation"_a = Activation::kNone);
  nb::class_<Sampler>(m, "Sampler")
      .def(nb::init<uint64_t, int, float, int, float, float, float, float, float,
                    std::vector<std::pair<int, float>>, int, std::vector<int>, int, int>(),
           "noise_key"_a, "prompt_length"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a,
           "repetition_penalty"_a, "presence_penalty"_a, "frequency_penalty"_a, "logit_bias"_a,
           "min_tokens"_a, "stop_token_ids"_a, "logprobs"_a, "prompt_logprobs"_a);
  nb::class_<Program> program(m, "Program");
  program.def(nb::init<ThreadPool&, int, int>(), nb::keep_alive<1, 2>())
      .def("embed", recorder(embed_op))
      .def("rotation", recorder(rotation_op))
      .def("norm", recorder(norm_op))
      .def("add", recorder(add_op))
      .def("gated", recorder(gated_op))
      .def("output_rows", recorder(output_rows_op))
      .def("linear", recorder(linear_op), "x"_a, "norm"_a.none(), "projections"_a,
           "residual"_a.none(), "scale"_a)
      .def("attention", recorder(attention_op))
      .def("experts", recorder(experts_op), "x"_a, "router_logits"_a, "experts"_a, "routing"_a,
           "gating"_a, "residual"_a.none(), "scale"_a, "out"_a)
      .def("embed_places", recorder(embed_places_op))
      .def("layer_norm", record_layer_norm)
      .def("bidirectional_attention", recorder(bidirectional_attention_op))
      .def("pool", recorder(pool_op))
      .def("encode", encode)
      .def("set_logits", &Program::set_logits)
      .def("size", &Program::size)
      .def("run_part", run_part)
      .def("run", run);
  bind_draft(m, program);
  bind_latent(m, program);
  bind_lora(m, program);
  bind_parallel(m, program);
  bind_recurrent(m, program);
  bind_sparse(m, program);
}

}  // namespace
}  // namespace greenroom::ISA

#define NAMED_MODULE(name, variable) NB_MODULE(name, variable)

NAMED_MODULE(MODULE_NAME, m) {
  using namespace greenroom::ISA;
  nb::set_leak_warnings(false);
  m.def("supported_instruction_sets", supported_instruction_sets);
  nb::class_<ThreadPool>(m, "ThreadPool")
      .def(nb::init<int>())
      .def("progress", &ThreadPool::progress);
  bind_weights(m);
  bind_program(m);
}
