// Packed weight matrices and their products.
//
// A matrix maps `inputs` values to `outputs` columns. It is stored as panels of 32 columns, and a
// panel as groups of 32 inputs, so a product reads it once from front to back. Both sizes are
// padded with zero weights. layouts.h says what a group holds in each format.
#pragma once

#include <cstddef>
#include <string_view>

#include "floats.h"

namespace greenroom::ISA {

constexpr int kPanel = 32;
constexpr int kGroup = 32;

struct Format;

struct Matrix {
  const Format* format;
  std::byte* data;
  int outputs, inputs;
  float multiplier = 1;         // applies to every weight
  const float* bias = nullptr;  // padded like the columns

  int panels() const { return ceil_div(outputs, kPanel); }
  int groups() const { return ceil_div(inputs, kGroup); }
  size_t panel_bytes() const;
  size_t input_row_bytes() const;
  std::byte* panel(int index) const { return data + index * panel_bytes(); }
};

// A matrix as checkpoints hold it: one row for each output. Dense formats have `values` alone.
struct Unpacked {
  const void* values;  // floats of the format's type, or one code a byte
  const uint16_t* scales;
  const uint16_t* minimums;
};

// Each maps zero to zero, which keeps the padding of a row.
enum class Activation { kNone, kGelu, kTanh };

// kernels/ops.py says what this computes.
struct Gating {
  float slope = 1, cubic = 0, limit = kInfinity, shift = 0;

  INLINE Floats apply(Floats gate, Floats up) const {
    if (slope == 1 && limit == kInfinity && cubic == 0 && shift == 0) return up * silu(gate);
    gate = min(splat(limit), gate);
    up = max(splat(-limit), min(splat(limit), up)) + splat(shift);
    return up * times_sigmoid(gate, gate * fma(gate * gate, splat(cubic), splat(slope)));
  }
};

// out = residual + scale * y, or gating(out, y) if there is one,
// where y = activation(input x matrix + bias).
struct Product {
  const Matrix* matrix;
  const std::byte* input;  // rows from Format::prepare
  int rows;
  float* out;
  size_t stride;  // of `out` and `residual`
  const float* residual = nullptr;
  float scale = 1;
  const Gating* gating = nullptr;
  Activation activation = Activation::kNone;
};

struct Format {
  std::string_view name;
  size_t group_bytes;        // one group of one panel
  size_t input_group_bytes;  // one group of one prepared row
  int value_bytes;           // of one element of Unpacked::values
  int inputs_per_scale;      // 0 in a dense format
  bool has_minimums;

  void (*pack)(const Matrix&, const Unpacked&, int panel);
  // One output's weights as floats, padded. This is how a tied embedding shares the head's memory.
  void (*unpack_row)(const Matrix&, int output, float* to);
  // Turns a padded row of activations into what `multiply` reads.
  void (*prepare)(const float* row, int groups, std::byte* to);
  void (*multiply)(const Product&, int panel);
};

const Format& find_format(std::string_view name);

inline size_t Matrix::panel_bytes() const { return groups() * format->group_bytes; }
inline size_t Matrix::input_row_bytes() const { return groups() * format->input_group_bytes; }

}  // namespace greenroom::ISA
