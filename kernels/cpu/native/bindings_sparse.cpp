// The ops of sparse.h.
#include "bindings.h"
#include "sparse.h"

namespace greenroom::ISA {

void bind_sparse(nb::module_& m, nb::class_<Program>& program) {
  nb::enum_<Part>(m, "SequencePart")
      .value("nothing", Part::kNothing)
      .value("prompt", Part::kPrompt)
      .value("answer", Part::kAnswer)
      .value("all", Part::kAll);
  nb::class_<Attended>(m, "Attended").def(nb::init<Tensor, Tensor, AttentionShape, Store>());
  nb::class_<RunSelection>(m, "RunSelection").def(nb::init<Tensor, int, int>());
  nb::class_<Eviction>(m, "Eviction")
      .def("__init__", [](Eviction* self, Array memory, int pages, int budget) {
        const int slots = memory.shape(0), shelves = memory.shape(2) - pages;
        new (self) Eviction{bytes_of<int32_t>(memory, memory.size() * sizeof(int32_t)), slots,
                            pages, shelves, budget};
      });
  nb::class_<Reads>(m, "Reads")
      .def(nb::init<int64_t, int64_t>())
      .def_ro("visible", &Reads::visible)
      .def_ro("read", &Reads::read);
  program.def("writing_attention", recorder(writing_attention_op))
      .def("attend_to_runs", recorder(attend_to_runs_op))
      .def("skipping_attention", recorder(skipping_attention_op))
      .def("select_by_index", recorder(select_by_index_op))
      .def("select_by_bounds", recorder(select_by_bounds_op), "layer"_a, "bounds"_a,
           "eviction"_a.none(), "selection"_a);
}

}  // namespace greenroom::ISA
