// The packed layout of a weight: [expert][panel][k][column], a panel being two vectors of output columns. Reading a
// panel from start to end gives each k's weights in turn. Columns and k are padded with zeros.
//
// Integer codes are [expert][panel][k / group][column][k % group], with the group that a lane multiplies at once.
// A panel of 4-bit codes has, for each of their groups, the columns' scales, their zero points if any, and then the
// codes as [k / 8][column][k % 8]. `blocks.h` has the layout of GGML's blocks.
#pragma once
#include "activations.h"
#include "blocks.h"
#include "formats.h"
#include "op.h"
#include "quantize.h"

constexpr int kDepthStep = 16;

struct WeightFormat {
  Type type;
  bool integer;
  int width;  // in bytes
  bool scaled;
  int depth_step = kDepthStep, scale_block = 0;  // unless the weight may have any
};
constexpr WeightFormat kWeightFormats[] = {{Type::F32, false, 4, false},
                                           {Type::F16, false, 2, false},
                                           {Type::Bf16, false, 2, false},
                                           {Type::E4m3, false, 1, true},
                                           {Type::I8, false, 1, true},
                                           {Type::U8, false, 1, true},
                                           {Type::I16, true, 2, true, Int16::kStep, Int16::kBlock},
                                           {Type::I8, true, 1, true, Int8::kStep, Int8::kBlock}};

struct Weight {
  explicit Weight(Arguments& in) {
    const Argument& packed = in.contiguous();
    type = packed.type;
    data = reinterpret_cast<uint8_t*>(packed.value);
    scales = in.array<float>();
    outputs = in.integer(), inputs = in.integer(), scale_block = in.integer_or(0), experts = in.integer_or(1);
    activation = Activation(in.integer()), gated = is_gated(activation), rows = outputs << gated;
    equalizers = in.array<float>(), integer = equalizers.data;
    group_size = in.integer_or(0), fp4 = in.integer(), order = in.array<int32_t>();
    in.split(1);  // the groups' scales and zero points are in `data`
    if (!in.skip_none()) {
      blocks = std::ranges::find(kBlockForms, BlockType(in.integer()), &BlockForm::type);
      require(blocks != std::end(kBlockForms), "there is no such block type");
      require(!group_size && inputs % blocks->size == 0, "the blocks are misshapen");
    }
    require(activation >= Activation::None && activation <= Activation::ClampedSwiGlu, "there is no such activation");
    require(outputs >= 0 && inputs > 0 && experts > 0 && scale_block >= 0, "a weight's sizes must be positive");
    require(scale_block % kDepthStep == 0, "a scale block must be a multiple of 16");
    auto format = std::ranges::find_if(kWeightFormats, [&](auto f) { return f.type == type && f.integer == integer; });
    require(format != std::end(kWeightFormats), "weights cannot have this type");
    require(!integer || equalizers.size == experts * inputs, "the equalizers are misshapen");
    require((type == Type::U8) == (group_size > 0 || blocks) && (!group_size || (group_size | inputs) % 16 == 0),
            "the groups are misshapen");
    require(!order.data || order.size == experts * inputs, "the order is misshapen");
    if (integer) scale_block = format->scale_block;
    width = format->width, scaled = format->scaled && !blocks;
    panels = ceil_div(rows, kPanel), depth = round_up(inputs, format->depth_step);
    scale_rows = !scaled ? 0 : scale_block ? ceil_div(inputs, scale_block) : 1;
    expert_bytes = Arguments::elements(packed) / experts * width;
    require(expert_bytes >= panels * panel_bytes(), "a weight is smaller than its sizes say");
    require(scales.size >= experts * panels * scale_rows * kPanel, "a weight has too few scales");
  }

  void require_order() const {
    for (Index i = 0; i < order.size; i++) require_index(order[i], inputs, "the order is out of range");
  }

  Index groups() const { return ceil_div(inputs, group_size); }
  Index group_header_bytes() const { return kPanel * (fp4 ? 2 : 3); }
  Index panel_bytes() const {
    if (blocks) return inputs / blocks->size * blocks->packed_bytes();
    return group_size ? depth * kPanel / 2 + groups() * group_header_bytes() : depth * kPanel * width;
  }
  uint8_t* panel(Index expert, Index index) const { return data + expert * expert_bytes + index * panel_bytes(); }
  const float* equalizers_of(Index expert) const { return equalizers.data + expert * inputs; }
  float* panel_scales(Index expert, Index index) const {
    return scales.data + (expert * panels + index) * scale_rows * kPanel;
  }

  // A gated panel is a vector of gates and a vector of their ups, so that a tile can apply the activation.
  Index output_of(Index panel, int column) const {
    return gated ? panel * kLanes + column % kLanes : panel * kPanel + column;
  }
  // Of the matrix that was packed, counting through its experts.
  Index row_of(Index expert, Index panel, int column) const {
    return expert * rows + (gated && column >= kLanes ? outputs : 0) + output_of(panel, column);
  }

  Type type;
  Activation activation;
  bool scaled, gated, integer, fp4;
  const BlockForm* blocks = nullptr;
  uint8_t* data;
  Array<float> scales;      // [expert][panel][scale row][column]
  Array<float> equalizers;  // [expert][k]
  Array<int32_t> order;     // [expert][k]
  Index outputs, rows, inputs, scale_block, group_size, experts, expert_bytes, width, panels, depth, scale_rows;
};
