// Into the layout of `weights.h`, and out of it again.
#pragma once
#include "block_packing.h"
#include "float_tile.h"
#include "integer_tile.h"

// bfloat16 columns alternate between a panel's two vectors, so that a shift and a mask widen them.
inline int place_of(const Weight& weight, int column) {
  return weight.type == Type::Bf16 ? column % kLanes * 2 + column / kLanes : column;
}

template <class T>
void copy_column(const Weight& weight, const void* row, uint8_t* panel, int column, Index first, Index count) {
  const T* from = static_cast<const T*>(row) + first;
  T* to = reinterpret_cast<T*>(panel) + first * kPanel + place_of(weight, column);
  __builtin_prefetch(from + 2 * count), __builtin_prefetch(from + 2 * count + count / 2);
  UNROLL for (Index k = 0; k < count; k++) to[k * kPanel] = from[k];
}

inline Op pack(Context, Arguments in) {
  const Argument& source = in.contiguous();
  Array<float> scales = in.array<float>();
  Weight weight(in);
  Index rows = weight.experts * weight.rows, inputs = weight.inputs;
  require(source.type == weight.type && Arguments::elements(source) == rows * inputs, "the matrix is misshapen");
  require(scales.size == rows * weight.scale_rows && !weight.integer && weight.type != Type::U8,
          "quantized weights, and no others, need a scale for each row and block");
  auto copy = weight.width == 4 ? copy_column<float> : weight.width == 2 ? copy_column<uint16_t> : copy_column<uint8_t>;
  float unit = weight.type == Type::E4m3 ? E4m3::kUnit : 1;
  auto body = [&](Index task, int) {
    constexpr Index kRun = 64;
    Index expert = task / weight.panels, index = task % weight.panels;
    uint8_t* panel = weight.panel(expert, index);
    if (index == weight.panels - 1 || inputs < weight.depth) std::memset(panel, 0, weight.panel_bytes());
    for (Index first = 0; first < inputs; first += kRun) {
      for (int column = 0; column < kPanel; column++) {
        if (weight.output_of(index, column) >= weight.outputs) continue;
        auto* row =
            reinterpret_cast<uint8_t*>(source.value) + weight.row_of(expert, index, column) * inputs * weight.width;
        copy(weight, row, panel, column, first, std::min(kRun, inputs - first));
      }
    }
    for (Index i = 0; i < weight.scale_rows * kPanel; i++) {
      Index column = i % kPanel, at = weight.row_of(expert, index, column) * weight.scale_rows + i / kPanel;
      weight.panel_scales(expert, index)[i] = weight.output_of(index, column) < weight.outputs ? scales[at] * unit : 0;
    }
  };
  co_yield Tasks(weight.experts * weight.panels, body);
}

inline Op pack_groups(Context, Arguments in) {
  Array<uint8_t> codes = in.array<uint8_t>();
  Array<float> scales = in.array<float>();
  const Argument& group_scales = in.contiguous();
  Array<uint8_t> zeros = in.array<uint8_t>();
  Weight weight(in);
  require(weight.group_size && group_scales.type == Type::F16, "the weight has no groups");
  const Index rows = weight.experts * weight.rows, groups = weight.groups(), inputs = weight.inputs;
  require(2 * codes.size == rows * inputs && scales.size == rows &&
              Arguments::elements(group_scales) == rows * groups && zeros.size == (weight.fp4 ? 0 : rows * groups),
          "the matrix is misshapen");
  weight.require_order();
  auto body = [&](Index task, int) {
    const Index expert = task / weight.panels, index = task % weight.panels;
    std::memset(weight.panel(expert, index), 0, weight.panel_bytes());
    for (int column = 0; column < kPanel; column++) {
      const Index row = weight.row_of(expert, index, column);
      const bool exists = weight.output_of(index, column) < weight.outputs;
      weight.panel_scales(expert, index)[column] = exists ? scales[row] : 0;
      uint8_t* to = weight.panel(expert, index);
      for (Index group = 0, k = 0; exists && group < groups; group++) {
        store(to + 2 * column, reinterpret_cast<const uint16_t*>(group_scales.value)[row * groups + group]);
        if (!weight.fp4) to[2 * kPanel + column] = zeros[row * groups + group];
        to += weight.group_header_bytes();
        for (Index end = std::min(k + weight.group_size, inputs); k < end; k += 8, to += 4 * kPanel) {
          std::memcpy(to + 4 * column, &codes[(row * inputs + k) / 2], 4);
        }
      }
    }
  };
  co_yield Tasks(weight.experts * weight.panels, body);
}

template <class Format>
INLINE Vec widen_up_to(const typename Format::Stored* from, Index count) {
  if (count >= kLanes) [[likely]]
    return Format::widen(from);
  typename Format::Stored part[kLanes] = {};
  if (count > 0) std::copy_n(from, count, part);
  return Format::widen(part);
}

template <class Scheme, class Format>
void quantize_panel(const Weight& weight, const void* matrix, Index expert, Index index) {
  using Code = typename Scheme::Code;
  constexpr int kGroup = Dot<Code>::kGroup;
  Code* panel = reinterpret_cast<Code*>(weight.panel(expert, index));
  float* scales = weight.panel_scales(expert, index);
  for (Index first = 0; first < weight.depth; first += Scheme::kBlock) {
    const Index size = std::min<Index>(Scheme::kBlock, weight.depth - first), left = weight.inputs - first;
    const float* equalizers = weight.equalizers_of(expert) + first;
    for (int column = 0; column < kPanel; column++, scales++) {
      Code codes[Scheme::kBlock] = {};
      *scales = 0;
      if (weight.output_of(index, column) < weight.outputs) {
        auto* row = static_cast<const typename Format::Stored*>(matrix);
        row += weight.row_of(expert, index, column) * weight.inputs + first;
        auto values = [=](Index i) {
          __builtin_prefetch(row + Scheme::kBlock + i);
          Vec equalizer = load_up_to(equalizers + i, left - i);
          return widen_up_to<Format>(row + i, left - i) / (equalizer > 0 ? equalizer : splat(1));
        };
        auto fit = [=](float* block) { return weight_scaling<Scheme>(block, size); };
        *scales = Scheme::kWeightUnit * quantize_block<Scheme>(size, codes, values, fit);
      }
      for (Code& code : codes) code ^= Dot<Code>::kOffset;
      Code* to = panel + first * kPanel + column * kGroup;
      UNROLL for (Index k = 0; k < size; k += kGroup) std::memcpy(to + k * kPanel, codes + k, kGroup * sizeof(Code));
    }
  }
}

template <class Scheme>
auto panel_quantizer(Type from) {
  require(from == Type::F32 || from == Type::F16 || from == Type::Bf16, "only floats can be quantized");
  if (from == Type::F32) return quantize_panel<Scheme, F32>;
  return from == Type::F16 ? quantize_panel<Scheme, F16> : quantize_panel<Scheme, Bf16>;
}

inline Op quantize(Context, Arguments in) {
  const Argument& source = in.contiguous();
  Weight weight(in);
  require(weight.integer && Arguments::elements(source) == weight.experts * weight.rows * weight.inputs,
          "the matrix is misshapen");
  auto fill = weight.type == Type::I16 ? panel_quantizer<Int16>(source.type) : panel_quantizer<Int8>(source.type);
  auto body = [&](Index task, int) {
    fill(weight, reinterpret_cast<const void*>(source.value), task / weight.panels, task % weight.panels);
  };
  co_yield Tasks(weight.experts * weight.panels, body);
}

template <class Format>
void unpack_row(const Weight& table, Index row, float* out) {
  using Stored = typename Format::Stored;
  constexpr Index kRun = 512;
  const Stored* column = reinterpret_cast<const Stored*>(table.panel(0, row / kPanel)) + place_of(table, row % kPanel);
  for (Index first = 0; first < table.inputs; first += kRun) {
    const Index count = std::min(kRun, table.inputs - first);
    Stored run[kRun];
    UNROLL for (Index k = 0; k < count; k++) run[k] = column[(first + k) * kPanel];
    for (Index k = 0; k < count; k += kLanes)
      store_up_to(out + first + k, widen_up_to<Format>(run + k, count - k), count - k);
  }
}

inline void dequantize_row(const Weight& table, Index row, float* out) {
  const int16_t* codes = reinterpret_cast<const int16_t*>(table.panel(0, row / kPanel)) + row % kPanel * kShortGroup;
  const float* scales = table.panel_scales(0, row / kPanel) + row % kPanel;
  for (Index k = 0; k < table.inputs; k++) {
    Index within = k % kShortGroup;
    out[k] = codes[(k - within) * kPanel + within] * scales[k / Int16::kBlock * kPanel] * table.equalizers[k];
  }
}

inline Op embed(Context, Arguments in) {
  Array<int32_t> ids = in.array<int32_t>();
  Weight table(in);
  Matrix out = in.matrix();
  Index rows = in.live({ids.size, out.tokens});
  require((table.width > 1 || (table.blocks && !table.order.data)) && !table.gated && out.columns == table.inputs,
          "the table must be unquantized or in blocks, and as wide as the output");
  for (Index row = 0; row < rows; row++) require_index(ids[row], table.outputs, "a token id is out of range");
  auto copy = table.type == Type::F32 ? unpack_row<F32> : table.type == Type::F16 ? unpack_row<F16> : unpack_row<Bf16>;
  if (table.integer) copy = dequantize_row;
  if (table.blocks) copy = kBlockUnpackers[table.blocks - kBlockForms];
  auto body = [&](Index row, int) { copy(table, ids[row], out[row]); };
  co_yield Tasks(rows, body);
}
