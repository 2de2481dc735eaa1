// What the files of bindings share. They take plain buffers, which Python owns and keeps alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace greenroom::ISA {

using Array = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using OptionalArray = std::optional<Array>;

template <class T>
T* bytes_of(const Array& array, size_t needed) {
  if (array.nbytes() < needed) throw std::invalid_argument("a buffer is too small for its shape");
  return static_cast<T*>(const_cast<void*>(array.data()));
}

// A method that records the op which `make` builds from the same arguments.
template <class... Arguments>
auto recorder(std::unique_ptr<Op> (*make)(Arguments...)) {
  return [make](Program& program, Arguments... arguments) { program.append(make(arguments...)); };
}

void bind_draft(nb::module_& m, nb::class_<Program>& program);
void bind_latent(nb::module_& m, nb::class_<Program>& program);
void bind_lora(nb::module_& m, nb::class_<Program>& program);
void bind_parallel(nb::module_& m, nb::class_<Program>& program);
void bind_recurrent(nb::module_& m, nb::class_<Program>& program);
void bind_sparse(nb::module_& m, nb::class_<Program>& program);

}  // namespace greenroom::ISA
