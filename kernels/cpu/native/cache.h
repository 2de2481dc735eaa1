// The cache as ops see it: blocks of one size, in which each store has a place.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "floats.h"
#include "step.h"

namespace greenroom::ISA {

// A block's size is known only once the whole model is recorded, so ops point to this.
struct CacheMemory {
  int num_blocks, block_size;
  std::byte* data = nullptr;
  size_t block_bytes = 0;
};

struct Store {
  enum Type { kFloat32, kFloat16, kBFloat16, kFloat8, kInt8 };
  const CacheMemory* memory;
  int group;
  size_t offset;
  Type type;
  int every = 1, shift = 0;  // as in spec/cache_shape.py

  int entries_before(int position) const {
    return every == 1 ? position : (position + shift) / every;
  }
  bool makes_entry_at(int position) const { return (position + 1 + shift) % every == 0; }
  int block_size() const { return memory->block_size; }

  // Its part of a sequence's block `index`.
  template <class T>
  T* in_block(const Span& span, int index) const {
    const size_t block = span.block_tables[group][index];
    return reinterpret_cast<T*>(memory->data + block * memory->block_bytes + offset);
  }

  // An op must call this before `in_block`.
  void check_tables(const Step& step) const {
    for (const Span& span : step.spans) {
      const size_t needed = ceil_div(span.start + span.count, block_size());
      const auto table = span.block_tables.at(group);
      uint32_t highest = 0;
      for (const int32_t block : table) highest = std::max(highest, uint32_t(block));
      if (table.size() < needed || highest >= uint32_t(memory->num_blocks)) {
        throw std::out_of_range("a block table is too short, or points outside the cache");
      }
    }
  }

  // Makes OpOf<T>, for the type T of its numbers.
  template <template <class> class OpOf, class... Arguments>
  std::unique_ptr<Op> make(const Arguments&... arguments) const {
    switch (type) {
      case kFloat16:
        return std::make_unique<OpOf<Half>>(arguments...);
      case kBFloat16:
        return std::make_unique<OpOf<BFloat>>(arguments...);
      case kFloat8:
        return std::make_unique<OpOf<Float8>>(arguments...);
      case kInt8:
        return std::make_unique<OpOf<int8_t>>(arguments...);
      default:
        return std::make_unique<OpOf<float>>(arguments...);
    }
  }
};

}  // namespace greenroom::ISA
