// A product for each head. A task takes one head of a few tokens through all of that head's panels.
#pragma once
#include "matmul.h"
#include "rope.h"

inline Op head_matmul(Context context, Arguments in) {
  constexpr Index kMostRows = 48;
  constexpr Index kRowBytes = 4 * (kMaxHeadDim + 16);  // a row's packed inputs in any arithmetic, and its block
  Matrix x = in.matrix();
  Weight weight(in);
  Matrix out = in.matrix();
  const Index rows = in.live({x.tokens, out.tokens}), heads = weight.experts, stripes = ceil_div(rows, kMostRows);
  require(x.per_token == 1 && out.per_token == 1, "a product by heads takes two-dimensional matrices");
  require(x.columns % heads == 0 && weight.inputs <= x.columns / heads && out.columns == heads * weight.outputs,
          "the matrices do not fit the weight");
  require(weight.inputs <= kMaxHeadDim && tile_kernels(weight).row_bytes(weight) + 32 <= kRowBytes,
          "a head may have at most 512 inputs");
  auto multiply = [&](Index task, int) {
    const Index head = task / stripes, first = rows * (task % stripes) / stripes;
    const Index count = rows * (task % stripes + 1) / stripes - first;
    alignas(64) uint8_t scratch[kMostRows * kRowBytes];
    Context own{context.threads, context.spin, {scratch, sizeof scratch}};
    Product product(own, {x[first] + head * (x.columns / heads), count, 1, weight.inputs, x.stride}, weight,
                    {out[first] + head * weight.outputs, count, 1, weight.outputs, out.stride}, count);
    product.add_rows(head, 0, count);
    for (Index i = 0; i < product.num_packs(); i++) product.pack(i);
    for (Index i = 0; i < product.num_tasks(); i++) product.multiply(i);
  };
  co_yield Tasks(heads * stripes, multiply);
}
