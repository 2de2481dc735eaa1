#include "matrix.h"

#include <stdexcept>
#include <string>

#include "layouts.h"
#include "tiles.h"

namespace greenroom::ISA {
namespace {

// How far ahead of a single pass over the weights memory is requested.
constexpr int kPrefetchBytes = 8192;

// Requests `lines` cache lines for each group that a tile multiplies.
struct Prefetcher {
  const std::byte* next;
  int lines;

  INLINE void advance() {
    for (int i = 0; i < lines; ++i, next += kCacheLine) __builtin_prefetch(next, 0, 2);
  }
};

template <class Layout>
void pack(const Matrix& matrix, const Unpacked& from, int panel) {
  using Value = typename Layout::Value;
  constexpr int kScales = Layout::kInputsPerScale ? kGroup / Layout::kInputsPerScale : 0;
  auto* halves = reinterpret_cast<typename Layout::Weights*>(matrix.panel(panel));
  const int columns = std::min(kPanel, matrix.outputs - panel * kPanel);
  const int groups = matrix.groups();
  for (int g = 0; g < groups; ++g, halves += kHalves) {
    std::memset(halves, 0, kHalves * sizeof *halves);
    for (int column = 0; column < columns; ++column) {
      const size_t row = size_t(panel) * kPanel + column;
      const Value* values =
          static_cast<const Value*>(from.values) + row * matrix.inputs + g * kGroup;
      Value padded[kGroup];
      if (const int left = matrix.inputs - g * kGroup; left < kGroup) {
        std::fill(std::copy_n(values, left, padded), padded + kGroup, Value{});
        values = padded;
      }
      const auto of_group = [&](const uint16_t* all) {
        return all ? reinterpret_cast<const Half*>(all) + (row * groups + g) * kScales : nullptr;
      };
      Layout::set_column(halves[column / kLanes], column % kLanes, values, of_group(from.scales),
                         of_group(from.minimums));
    }
  }
}

template <class Layout>
void unpack_row(const Matrix& matrix, int output, float* to) {
  const auto* half =
      reinterpret_cast<const typename Layout::Weights*>(matrix.panel(output / kPanel)) +
      output % kPanel / kLanes;
  for (int g = 0; g < matrix.groups(); ++g, half += kHalves) {
    for (int k = 0; k < kGroup; ++k) {
      float lanes[kLanes];
      store(lanes, Layout::weights_of_input(*half, k));
      to[g * kGroup + k] = lanes[output % kLanes] * matrix.multiplier;
    }
  }
  std::fill(to + matrix.inputs, to + matrix.groups() * kGroup, 0.0f);
}

template <class Layout>
void prepare(const float* row, int groups, std::byte* to) {
  auto* inputs = reinterpret_cast<typename Layout::Inputs*>(to);
  for (int g = 0; g < groups; ++g) Layout::prepare(row + g * kGroup, inputs[g]);
}

void finish(const Product& product, int first_row, int rows, int column,
            const float (*sums)[kPanel]) {
  const Matrix& matrix = *product.matrix;
  for (int r = 0; r < rows; ++r) {
    UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      const size_t at = (first_row + r) * product.stride + column + c;
      Floats y = load(sums[r] + c) * splat(matrix.multiplier);
      if (matrix.bias) y = y + load(matrix.bias + column + c);
      if (product.activation == Activation::kGelu) y = gelu(y);
      if (product.activation == Activation::kTanh) y = tanh(y);
      y = product.gating ? product.gating->apply(load(product.out + at), y)
                         : y * splat(product.scale);
      store(product.out + at, product.residual ? load(product.residual + at) + y : y);
    }
  }
}

template <class Layout, int kRows, int kWidth>
__attribute__((noinline, flatten)) void multiply_tile(const typename Layout::Weights* weights,
                                                      const typename Layout::Inputs* inputs,
                                                      int groups, Prefetcher& prefetcher,
                                                      float* out) {
  Prefetcher ahead = prefetcher;
  Floats sums[kRows][kWidth];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int h = 0; h < kWidth; ++h) sums[r][h] = splat(0.0f);
  }
  for (int g = 0; g < groups; ++g) {
    ahead.advance();
    // With few rows there is too little arithmetic to hide even the second-level cache.
    if constexpr (kRows <= Layout::kFewRows && kWidth == kHalves) {
      const auto* next = reinterpret_cast<const std::byte*>(weights + (g + 1) * kHalves);
      UNROLL for (size_t at = 0; at < kHalves * sizeof *weights; at += kCacheLine) {
        __builtin_prefetch(next + at, 0, 3);
      }
    }
    Layout::accumulate(weights + g * kHalves, inputs + g, groups, sums);
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int h = 0; h < kWidth; ++h) store(out + r * kPanel + h * kLanes, sums[r][h]);
  }
  prefetcher = ahead;
}

// A tile spans both halves of a panel where the registers allow it.
constexpr int tile_width(int rows) { return kParts == 1 || rows == 1 ? kHalves : 1; }

template <class Layout>
void multiply(const Product& product, int panel) {
  using Weights = typename Layout::Weights;
  const Matrix& matrix = *product.matrix;
  const int groups = matrix.groups();
  const std::byte* start = matrix.panel(panel);
  const auto* inputs = reinterpret_cast<const typename Layout::Inputs*>(product.input);

  // One pass is bound by memory and asks for bytes just ahead of itself. Several passes find this
  // panel in the cache, and between them fetch the next one while they compute.
  const int passes = ceil_div(product.rows, Layout::kTileRows) * kHalves / tile_width(product.rows);
  Prefetcher prefetcher{start + (passes == 1 ? kPrefetchBytes : matrix.panel_bytes()),
                        ceil_div(kHalves * sizeof(Weights), kCacheLine * passes)};

  for_each_tile<Layout::kTileRows>(product.rows, [&](auto height, int first_row) {
    constexpr int kRows = height, kWidth = tile_width(kRows);
    float sums[kRows][kPanel];
    for (int h = 0; h < kHalves; h += kWidth) {
      multiply_tile<Layout, kRows, kWidth>(reinterpret_cast<const Weights*>(start) + h,
                                           inputs + size_t(first_row) * groups, groups, prefetcher,
                                           sums[0] + h * kLanes);
    }
    finish(product, first_row, kRows, panel * kPanel, sums);
  });
}

template <class Layout>
constexpr Format format(std::string_view name) {
  return {name,
          kHalves * sizeof(typename Layout::Weights),
          sizeof(typename Layout::Inputs),
          sizeof(typename Layout::Value),
          Layout::kInputsPerScale,
          Layout::kHasMinimums,
          pack<Layout>,
          unpack_row<Layout>,
          prepare<Layout>,
          multiply<Layout>};
}

constexpr Format kFormats[] = {
    format<DenseLayout<float>>("float32"),
    format<DenseLayout<Half>>("float16"),
    format<DenseLayout<BFloat>>("bfloat16"),
    format<DenseLayout<Float8>>("fp8"),
    format<QuantizedLayout<8>>("q8_0"),
    format<QuantizedLayout<8, kFromMinimum>>("q8_1"),
    format<QuantizedLayout<6, kCentred, 16>>("q6_k"),
    format<QuantizedLayout<5>>("q5_0"),
    format<QuantizedLayout<5, kFromMinimum>>("q5_1"),
    format<QuantizedLayout<4>>("q4_0"),
    format<QuantizedLayout<4, kFromMinimum>>("q4_1"),
    format<QuantizedLayout<4, kFloat4Levels>>("mxfp4"),
    format<QuantizedLayout<4, kFloat4Levels, 16>>("nvfp4"),
};

}  // namespace

const Format& find_format(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  throw std::invalid_argument("unknown weight format " + std::string(name));
}

}  // namespace greenroom::ISA
