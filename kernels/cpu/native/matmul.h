// Matrix products, dense and by expert: which rows meet which panels, and when. Threads split outputs, never K.
#pragma once
#include <unistd.h>

#include "block_tile.h"
#include "float_tile.h"
#include "grouped_tile.h"
#include "integer_tile.h"

inline const TileKernels& tile_kernels(const Weight& weight) {
  Type type = weight.type;
  if (weight.blocks) return *kBlockKernels[weight.blocks - kBlockForms];
  if (weight.group_size && (weight.group_size | weight.inputs) % 32) {
    return weight.fp4 ? kTileKernels<GroupedTile<16, true>> : kTileKernels<GroupedTile<16, false>>;
  }
  if (weight.group_size) return weight.fp4 ? kTileKernels<GroupedTile<32, true>> : kTileKernels<GroupedTile<32, false>>;
  if (weight.integer) return type == Type::I16 ? kTileKernels<IntegerTile<Int16>> : kTileKernels<IntegerTile<Int8>>;
  if (type == Type::E4m3)
    return weight.scale_block ? kTileKernels<FloatTile<E4m3, true>> : kTileKernels<FloatTile<E4m3>>;
  if (type == Type::I8) return weight.scale_block ? kTileKernels<FloatTile<I8, true>> : kTileKernels<FloatTile<I8>>;
  if (type == Type::Bf16) return kTileKernels<FloatTile<Bf16>>;
  return type == Type::F16 ? kTileKernels<FloatTile<F16>> : kTileKernels<FloatTile<F32>>;
}

// Whether weights that are read once should stay out of the L3 cache. Many cores have enough of it to hold a good part
// of a model, and need not share theirs with the router. Only Zen with AVX-512 is known to read as fast that way.
inline bool weights_are_transient([[maybe_unused]] int threads) {
#if defined(__AVX512F__)
  return threads <= 4 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

class Product {
 public:
  // `order` lists the output rows, grouped by expert; null is all of them, in order.
  Product(Context& context, Matrix<float> x, const Weight& weight, Matrix<float> out, Index rows,
          const int32_t* order = nullptr, const float* bias = nullptr, Matrix<float> addend = {})
      : x_(x), out_(out), addend_(addend), weight_(weight), kernels_(tile_kernels(weight)), order_(order), bias_(bias) {
    require(x.columns == weight.inputs && out.columns == weight.outputs, "the matrices do not fit the weight");
    row_bytes_ = kernels_.row_bytes(weight), transient_ = weights_are_transient(context.threads);
    blocks_ = context.take<Block>(rows);
    packed_ = context.take<uint8_t>(rows * row_bytes_);
  }

  // Cuts an expert's rows into even blocks that stay in the L2 cache while the panels pass by.
  void add_rows(Index expert, Index first, Index rows) {
    Index limit = std::max<Index>(kBlockBytes / (row_bytes_ * kernels_.best_rows), 2) * kernels_.best_rows;
    add_blocks(expert, first, rows, ceil_div(rows, limit));
  }

  // Many rows of a weight that the outer caches keep go faster in stripes: one task packs a few rows and takes them
  // through every panel, so that what it packed never leaves its core.
  bool suits_stripes(Index rows, int threads) const {
    return weight_.expert_bytes <= kStripedBytes && rows >= kLeastStripes * kStripeRows * threads;
  }

  Index add_stripes(Index rows, int threads) {
    add_blocks(0, 0, rows, round_up(ceil_div(rows, kStripeRows), threads));
    return num_blocks_;
  }

  void multiply_stripe(Index stripe, int thread) const {
    const Block& block = blocks_[stripe];
    uint8_t* packed = packed_ + thread * most_rows_ * row_bytes_;
    for (Index tile = 0; tile < block.tiles; tile++) pack(block, tile, packed);
    for (Index panel = 0; panel < weight_.panels; panel++) multiply(block, packed, panel, 1, 0);
  }

  Index num_packs() const { return num_blocks_ * tiles_of(most_rows_); }
  Index num_tasks() const { return num_blocks_ * tasks_per_block(); }

  void pack(Index task) const {
    const Block& block = blocks_[task / tiles_of(most_rows_)];
    Index tile = task % tiles_of(most_rows_);
    if (tile < block.tiles) pack(block, tile, packed_ + block.first * row_bytes_);
  }

  // A task's panels lie far apart, so that the next task's each follow on in memory.
  void multiply(Index task) const {
    Index gap = tasks_per_block(), panel = task % gap;
    const Block& block = blocks_[task / gap];
    const uint8_t* packed = packed_ + block.first * row_bytes_;
    if (streaming() && panel + (kStreams - 1) * gap < weight_.panels)
      return multiply(block, packed, panel, kStreams, gap);
    for (; panel < weight_.panels; panel += gap) multiply(block, packed, panel, 1, 0);
  }

 private:
  static constexpr Index kPrefetchBytes = 8 << 10;
  static constexpr Index kStripeRows = 48, kLeastStripes = 4, kStripedBytes = 6 << 20;
  static inline const Index kBlockBytes =
      std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE) * 3 / 8, 192 << 10, 480 << 10);

  struct Block {
    int32_t expert, first, rows, tiles;
    Index tile_start(Index tile) const { return first + rows * tile / tiles; }
  };

  Index tiles_of(Index rows) const {
    return ceil_div(rows, rows <= 2 * kernels_.rows ? kernels_.rows : kernels_.best_rows);
  }
  bool streaming() const { return most_rows_ <= kernels_.rows / kStreams; }
  Index tasks_per_block() const { return ceil_div(weight_.panels, streaming() ? kStreams : 1); }
  Index out_row(Index row) const { return order_ ? order_[row] : row; }

  void add_blocks(Index expert, Index first, Index rows, Index count) {
    for (Index i = 0; i < count; i++) {
      Index begin = rows * i / count, end = rows * (i + 1) / count;
      blocks_[num_blocks_++] = {int32_t(expert), int32_t(first + begin), int32_t(end - begin),
                                int32_t(tiles_of(end - begin))};
      most_rows_ = std::max(most_rows_, end - begin);
    }
  }

  // Brings one tile's rows into the form and order in which the tile reads them. `packed` is the block's.
  void pack(const Block& block, Index tile, uint8_t* packed) const {
    const Index first = block.tile_start(tile), rows = block.tile_start(tile + 1) - first;
    const float* starts[kTileRows];
    for (Index row = 0; row < rows; row++) starts[row] = x_[out_row(first + row) * x_.per_token / out_.per_token];
    const Index ahead = order_ || block.tiles == 1 ? kInputsAhead : rows * x_.stride;
    kernels_.pack(weight_, block.expert, {starts, rows, ahead}, packed + (first - block.first) * row_bytes_);
  }

  void multiply(const Block& block, const uint8_t* packed, Index panel, int panels, Index gap) const {
    alignas(64) float sums[kTileRows * kPanel];
    Index bytes = weight_.panel_bytes(), tiles = block.tiles;
    Tile tile{.x = nullptr,
              .weights = weight_.panel(block.expert, panel),
              .scales = weight_.panel_scales(block.expert, panel),
              .depth = weight_.depth,
              .scale_block = weight_.scale_block,
              .group_size = weight_.group_size,
              .weight_gap = gap * bytes,
              .scale_gap = gap * weight_.scale_rows * kPanel,
              .ahead = nullptr,
              .ahead_step = weight_.type == Type::U8 ? ceil_div(16 * bytes, weight_.depth * tiles)
                                                     : ceil_div(kPanel * weight_.width, tiles),
              .transient = transient_,
              .sums = sums};
    for (Index i = 0; i < tiles; i++) {
      Index first = block.tile_start(i), rows = block.tile_start(i + 1) - first;
      tile.x = packed + (first - block.first) * row_bytes_;
      // Several tiles share the fetching of the next panel, which keeps memory evenly busy.
      tile.ahead = tile.weights + (tiles == 1 ? kPrefetchBytes / panels : bytes + bytes * i / tiles);
      for (int p = 0; streaming() && p < panels; p++) claim_outputs(panel + p * gap, first, rows);
      (panels == 1 ? kernels_.one_panel[rows - 1] : kernels_.streams[rows - 1])(tile);
      for (int p = 0; p < panels; p++) finish(sums + p * rows * kPanel, block.expert, panel + p * gap, first, rows);
    }
  }

  // Another core read these lines last. Taking the next task would wait for the stores to get them from it.
  INLINE void claim_outputs(Index panel, Index first, Index rows) const {
    for (Index row = first; row < first + rows; row++) {
      const float* out = out_[out_row(row)];
      UNROLL for (int v = 0; v < 2; v++) __builtin_prefetch(out + weight_.output_of(panel, v * kLanes), 1);
    }
  }

  void finish(const float* sums, Index expert, Index panel, Index first, Index rows) const {
    const Activation activation = weight_.activation;
    const bool whole = weight_.output_of(panel, kPanel - 1) < weight_.outputs;
    // Constants take the branches out of the loop, which matters where rows are short.
    if (whole && activation == Activation::None)
      return finish(Activation::None, true, sums, expert, panel, first, rows);
    if (whole && activation == Activation::Gelu)
      return finish(Activation::Gelu, true, sums, expert, panel, first, rows);
    if (whole && activation == Activation::GeluTanh)
      return finish(Activation::GeluTanh, true, sums, expert, panel, first, rows);
    finish(activation, false, sums, expert, panel, first, rows);
  }

  INLINE void finish(Activation activation, bool whole, const float* sums, Index expert, Index panel, Index first,
                     Index rows) const {
    const float* scales = weight_.scaled && !weight_.scale_block ? weight_.panel_scales(expert, panel) : nullptr;
    const bool biased = bias_;
    const Matrix<float> out = out_, addend = addend_;
    Index outputs[2], left[2];
    Vec biases[2];
    UNROLL for (int v = 0; v < 2; v++) {
      outputs[v] = weight_.output_of(panel, v * kLanes), left[v] = whole ? kLanes : weight_.outputs - outputs[v];
      biases[v] = biased ? load_up_to(bias_ + weight_.row_of(expert, panel, v * kLanes), left[v]) : Vec{};
    }
    for (Index row = first; row < first + rows; row++, sums += kPanel) {
      Vec values[2];
      UNROLL for (int v = 0; v < 2; v++) {
        values[v] = load(sums + v * kLanes);
        if (scales) values[v] *= load(scales + v * kLanes);
        if (biased) values[v] += biases[v];
        if (addend.data) values[v] += load_up_to(addend[row] + weight_.row_of(0, panel, v * kLanes), left[v]);
      }
      float* to = out[out_row(row)];
      store_up_to(to + outputs[0], activate(activation, values[0], values[1]), left[0]);
      if (!is_gated(activation)) store_up_to(to + outputs[1], activate(activation, values[1], Vec{}), left[1]);
    }
  }

  Matrix<float> x_, out_, addend_;
  const Weight& weight_;
  const TileKernels& kernels_;
  const int32_t* order_;
  const float* bias_;
  Block* blocks_;
  uint8_t* packed_;
  Index row_bytes_, num_blocks_ = 0, most_rows_ = 0;
  bool transient_;
};

inline Op matmul(Context context, Arguments in) {
  Matrix x = in.matrix();
  Weight weight(in);
  Matrix out = in.matrix();
  Index rows = in.live({x.tokens, out.tokens});
  Array<float> bias = in.array<float>();
  Matrix addend = in.skip_none() ? Matrix<float>{} : in.matrix();
  require(!addend.data || (addend.columns == weight.rows && addend.tokens >= rows),
          "the addend does not fit the weight");
  require(x.per_token == 1 && out.per_token == 1, "a dense product takes two-dimensional matrices");
  require(!bias.data || bias.size == weight.rows, "the bias does not fit the weight");
  Product product(context, x, weight, out, rows, nullptr, bias.data, addend);
  if (product.suits_stripes(rows, context.threads)) {
    auto multiply = [&](Index stripe, int thread) { product.multiply_stripe(stripe, thread); };
    co_yield Tasks(product.add_stripes(rows, context.threads), multiply);
    co_return;
  }
  product.add_rows(0, 0, rows);
  auto pack = [&](Index task, int) { product.pack(task); };
  auto multiply = [&](Index task, int) { product.multiply(task); };
  co_yield Tasks(product.num_packs(), pack);
  co_yield Tasks(product.num_tasks(), multiply);
}

inline Op expert_matmul(Context context, Arguments in) {
  Matrix x = in.matrix();
  Weight weight(in);
  Matrix ids = in.matrix<int32_t>();
  Matrix out = in.matrix();
  Index k = ids.columns, rows = k * in.live({x.tokens, ids.tokens, out.tokens});
  Array<float> bias = in.array<float>();
  require(!bias.data || bias.size == weight.experts * weight.rows, "the bias does not fit the weight");
  require(out.per_token == k && (x.per_token == 1 || x.per_token == k), "the matrices do not fit the expert ids");

  // A counting sort of the rows by expert.
  int32_t *order = context.take<int32_t>(rows), *starts = context.take<int32_t>(weight.experts + 1);
  std::fill_n(starts, weight.experts + 1, 0);
  for (Index row = 0; row < rows; row++) {
    require_index(ids[row / k][row % k], weight.experts, "an expert id is out of range");
    starts[ids[row / k][row % k]]++;
  }
  for (Index expert = 0; expert < weight.experts; expert++) starts[expert + 1] += starts[expert];
  for (Index row = rows - 1; row >= 0; row--) order[--starts[ids[row / k][row % k]]] = row;

  Product product(context, x, weight, out, rows, order, bias.data);
  for (Index e = 0; e < weight.experts; e++) product.add_rows(e, starts[e], starts[e + 1] - starts[e]);
  auto pack = [&](Index task, int) { product.pack(task); };
  auto multiply = [&](Index task, int) { product.multiply(task); };
  co_yield Tasks(product.num_packs(), pack).shared_if(rows > kTileRows);
  co_yield Tasks(product.num_tasks(), multiply);
}
