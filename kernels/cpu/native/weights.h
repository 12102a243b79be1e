// The packed layout of a weight: [expert][panel][k][column], a panel being two vectors of output columns. Reading a
// panel from start to end gives each k's weights in turn. Columns and k are padded with zeros.
#pragma once
#include "activations.h"
#include "formats.h"
#include "op.h"

constexpr int kPanel = 2 * kLanes;
constexpr int kDepthStep = 16;

struct VecPair {
  Vec low, high;
};

template <class Format>
INLINE VecPair widen_panel(const typename Format::Stored* from) {
  if constexpr (std::is_same_v<Format, Bf16>) {
    Words both = load<Words>(from);
    return {Vec(both << 16), Vec(both & 0xffff0000)};
  } else {
    return {Format::widen(from), Format::widen(from + kLanes)};
  }
}

struct WeightFormat {
  Type type;
  int width;  // in bytes
  bool scaled;
};
constexpr WeightFormat kWeightFormats[] = {
    {Type::F32, 4, false}, {Type::F16, 2, false}, {Type::Bf16, 2, false}, {Type::E4m3, 1, true}, {Type::I8, 1, true}};

struct Weight {
  explicit Weight(Arguments& in) {
    const Argument& packed = in.contiguous();
    type = packed.type;
    data = reinterpret_cast<uint8_t*>(packed.value);
    scales = in.array<float>();
    columns = in.integer(), inputs = in.integer(), scale_block = in.integer_or(0), experts = in.integer_or(1);
    activation = Activation(in.integer()), gated = is_gated(activation), columns <<= gated;
    require(activation >= Activation::None && activation <= Activation::ClampedSwiGlu, "there is no such activation");
    require(columns >= 0 && inputs > 0 && experts > 0 && scale_block >= 0, "a weight's sizes must be positive");
    require(scale_block % kDepthStep == 0, "a scale block must be a multiple of 16");
    auto format = std::ranges::find(kWeightFormats, type, &WeightFormat::type);
    require(format != std::end(kWeightFormats), "weights cannot have this type");
    width = format->width, scaled = format->scaled;
    panels = ceil_div(columns, kPanel), depth = round_up(inputs, kDepthStep);
    scale_rows = !scaled ? 0 : scale_block ? ceil_div(inputs, scale_block) : 1;
    require(Arguments::elements(packed) >= experts * panels * depth * kPanel, "a weight is smaller than its sizes say");
    require(scales.size >= experts * panels * scale_rows * kPanel, "a weight has too few scales");
  }

  Index panel_bytes() const { return depth * kPanel * width; }
  uint8_t* panel(Index expert, Index index) const { return data + (expert * panels + index) * panel_bytes(); }
  float* panel_scales(Index expert, Index index) const {
    return scales.data + (expert * panels + index) * scale_rows * kPanel;
  }

  // bfloat16 columns alternate between a panel's two vectors, so that a shift and a mask widen them.
  int place(int column) const { return type == Type::Bf16 ? column % kLanes * 2 + column / kLanes : column; }

  Type type;
  Activation activation;
  bool scaled, gated;  // a gated weight's columns are gate, then up
  uint8_t* data;
  Array<float> scales;  // [expert][panel][scale row][column]
  Index columns, inputs, scale_block, experts, width, panels, depth, scale_rows;
};

template <class T>
void pack_panel(const Weight& weight, const void* matrix, Index expert, Index index) {
  constexpr int kRun = 64;
  T* panel = reinterpret_cast<T*>(weight.panel(expert, index));
  Index columns = std::min<Index>(kPanel, weight.columns - index * kPanel), inputs = weight.inputs;
  if (columns < kPanel || inputs < weight.depth) std::memset(panel, 0, weight.panel_bytes());
  const T* rows = static_cast<const T*>(matrix) + (expert * weight.columns + index * kPanel) * inputs;
  for (Index first = 0; first < inputs; first += kRun) {
    Index count = std::min<Index>(kRun, inputs - first);
    for (int column = 0; column < columns; column++) {
      const T* from = rows + column * inputs + first;
      T* to = panel + first * kPanel + weight.place(column);
      __builtin_prefetch(from + 2 * kRun), __builtin_prefetch(from + 2 * kRun + kRun / 2);
      UNROLL for (Index k = 0; k < count; k++) to[k * kPanel] = from[k];
    }
  }
}

inline Op pack(Context, Arguments in) {
  const Argument& source = in.contiguous();
  Array<float> scales = in.array<float>();
  Weight weight(in);
  Index rows = weight.experts * weight.columns;
  require(source.type == weight.type && Arguments::elements(source) == rows * weight.inputs, "the matrix is misshapen");
  require(scales.size == rows * weight.scale_rows,
          "quantized weights, and no others, need a scale for each row and block");
  auto body = [&](Index task, int) {
    Index expert = task / weight.panels, index = task % weight.panels;
    auto copy = weight.width == 4 ? pack_panel<float> : weight.width == 2 ? pack_panel<uint16_t> : pack_panel<uint8_t>;
    copy(weight, reinterpret_cast<const void*>(source.value), expert, index);
    float unit = weight.type == Type::E4m3 ? E4m3::kUnit : 1;
    for (Index i = 0; i < weight.scale_rows * kPanel; i++) {
      Index column = index * kPanel + i % kPanel, at = (expert * weight.columns + column) * weight.scale_rows;
      weight.panel_scales(expert, index)[i] = column < weight.columns ? scales[at + i / kPanel] * unit : 0;
    }
  };
  co_yield Tasks(weight.experts * weight.panels, body);
}

template <class Format>
void unpack_row(const Weight& table, Index row, float* out) {
  auto* panel = reinterpret_cast<const typename Format::Stored*>(table.panel(0, row / kPanel));
  for (Index k = 0; k < table.inputs; k++) {
    float columns[kPanel];
    store(columns, widen_panel<Format>(panel + k * kPanel));
    out[k] = columns[row % kPanel];
  }
}

inline Op embed(Context, Arguments in) {
  Array<int32_t> ids = in.array<int32_t>();
  Weight table(in);
  Matrix out = in.matrix();
  Index rows = in.live({ids.size, out.tokens});
  require(!table.scaled && out.columns == table.inputs, "the table must be unquantized and as wide as the output");
  for (Index row = 0; row < rows; row++) require_index(ids[row], table.columns, "a token id is out of range");
  auto copy = table.type == Type::F32 ? unpack_row<F32> : table.type == Type::F16 ? unpack_row<F16> : unpack_row<Bf16>;
  auto body = [&](Index row, int) { copy(table, ids[row], out[row]); };
  co_yield Tasks(rows, body);
}
