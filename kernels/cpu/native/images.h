// The ops that bring a picture into a tower, and the tower's rows into a prompt.
#pragma once
#include "rows.h"

inline Op patchify(Context, Arguments in) {
  const Argument& picture = in.contiguous();
  const Index size = in.integer();
  Array<float> levels = in.array<float>();
  Array<int32_t> patches = in.array<int32_t>();
  Matrix out = in.matrix();
  const Index rows = in.live({patches.size, out.tokens}), frames = in.integer();
  const bool channels_last = in.integer();
  require(picture.type == Type::U8 && picture.dims == 3 && picture.size[2] == 3, "a picture must be RGB bytes");
  const Index height = picture.size[0], width = picture.size[1];
  require(size > 0 && size <= std::min(height, width), "a patch does not fit the picture");
  require(levels.size == 3 * 256, "each channel needs 256 levels");
  require(frames > 0 && frames <= out.columns && out.columns == 3 * frames * size * size, "a row does not fit a patch");
  const Index across = width / size, plane = frames * size * size;
  for (Index row = 0; row < rows; row++) require_index(patches[row], height / size * across, "there is no such patch");
  const Index pixel_gap = channels_last ? 3 : 1, channel_gap = channels_last ? 1 : plane;
  auto body = [&](Index row, int) {
    const Index top = patches[row] / across * size, left = patches[row] % across * size;
    float* to = out[row];
    for (Index line = 0; line < frames * size; line++) {
      const uint8_t* from = reinterpret_cast<const uint8_t*>(picture.value) + 3 * ((top + line % size) * width + left);
      for (Index x = 0; x < size; x++, from += 3, to += pixel_gap) {
        UNROLL for (int channel = 0; channel < 3; channel++) to[channel * channel_gap] =
            levels[256 * channel + from[channel]];
      }
    }
  };
  co_yield each_row(rows, out.columns, body);
}

inline Op mix_rows(Context, Arguments in) {
  Matrix x = in.matrix();
  Matrix chosen = in.matrix<int32_t>();
  Matrix weights = in.matrix(), out = in.matrix();
  const Index rows = in.live({chosen.tokens, weights.tokens, out.tokens}), k = chosen.columns, size = out.columns;
  const bool adds = in.integer();
  require(x.columns == size && weights.columns == k, "the matrices differ in width");
  for (Index row = 0; row < rows; row++) {
    for (Index j = 0; j < k; j++) require_index(chosen[row][j], x.tokens, "a row index is out of range");
  }
  auto body = updater(out, [=](Vec old, Index row, Index i) {
    Vec sum{};
    for (Index j = 0; j < k; j++) sum = fused(load_up_to(x[chosen[row][j]] + i, size - i), splat(weights[row][j]), sum);
    return adds ? old + sum : sum;
  });
  co_yield each_row(rows, k * size, body);
}

inline Op convolve_rows(Context, Arguments in) {
  Matrix x = in.matrix();
  Matrix neighbours = in.matrix<int32_t>();
  Matrix taps = in.matrix(), out = in.matrix();
  const Index rows = in.live({neighbours.tokens, out.tokens}), k = neighbours.columns, size = out.columns;
  require(x.columns == size && taps.columns == size && taps.tokens == k, "the matrices differ in width");
  for (Index row = 0; row < rows; row++) {
    for (Index j = 0; j < k; j++) require_index(neighbours[row][j], x.tokens + 1, "a row index is out of range");
  }
  auto body = updater(out, [=](Vec, Index row, Index i) {
    Vec sum{};
    for (Index j = 0; j < k; j++) {
      const Index from = neighbours[row][j];
      if (from) sum = fused(load_up_to(x[from - 1] + i, size - i), load_up_to(taps[j] + i, size - i), sum);
    }
    return sum;
  });
  co_yield each_row(rows, k * size, body);
}

inline Op place_rows(Context, Arguments in) {
  Matrix store = in.matrix();
  Array<int32_t> chosen = in.array<int32_t>();
  Matrix out = in.matrix();
  const Index rows = in.live({chosen.size, out.tokens}), size = out.columns;
  const bool adds = in.integer();
  require(store.columns == size, "the matrices differ in width");
  for (Index row = 0; row < rows; row++) require_index(chosen[row], store.tokens + 1, "a row index is out of range");
  if (std::count(chosen.data, chosen.data + rows, 0) == rows) co_return;
  auto place = updater(out, [=](Vec old, Index row, Index i) {
    const Vec stored = load_up_to(store[chosen[row] - 1] + i, size - i);
    return adds ? old + stored : stored;
  });
  auto body = [&](Index row, int thread) {
    if (chosen[row]) place(row, thread);
  };
  co_yield each_row(rows, size, body);
}
