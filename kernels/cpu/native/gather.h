// An all-gather of columns between the ranks of one host, through memory that they share.
#pragma once
#include "op.h"
#include "waiting.h"

// The region starts with this, zeroed, and goes on with two slots that gathers use in turn. A rank can be at most one
// gather ahead of another, so it never writes the slot that a slower rank is still reading.
struct Exchange {
  static constexpr Index kBytes = 4096, kMaxRanks = 512;
  Signal arrivals;
  uint32_t gathers_done[kMaxRanks];
};
static_assert(sizeof(Exchange) <= Exchange::kBytes);

inline Op gather(Context context, Arguments in) {
  Array<uint8_t> region = in.array<uint8_t>();
  Index rank = in.integer(), ranks = in.integer();
  Matrix buffer = in.matrix();
  Index start = in.integer(), stop = in.integer(), rows = buffer.per_token * in.live({buffer.tokens});
  Index width = buffer.columns, slot_floats = (region.size - Exchange::kBytes) / Index(2 * sizeof(float));
  require(rank >= 0 && rank < ranks && ranks <= Exchange::kMaxRanks, "the rank is out of range");
  require(start >= 0 && start <= stop && stop <= width, "the columns are out of range");
  require(region.size >= Exchange::kBytes && rows * width <= slot_floats, "the shared region is too small");
  require(reinterpret_cast<uintptr_t>(region.data) % alignof(Exchange) == 0, "the shared region is not aligned");

  Exchange& exchange = *reinterpret_cast<Exchange*>(region.data);
  uint32_t number = ++exchange.gathers_done[rank];
  float* slot = reinterpret_cast<float*>(region.data + Exchange::kBytes) + number % 2 * slot_floats;
  auto send = [&](Index row, int) { std::copy(buffer[row] + start, buffer[row] + stop, slot + row * width + start); };
  auto receive = [&](Index row, int) {
    const float* from = slot + row * width;
    std::copy(from, from + start, buffer[row]);
    std::copy(from + stop, from + width, buffer[row] + stop);
  };
  co_yield each_row(rows, stop - start, send);
  exchange.arrivals.raise();
  for (uint32_t seen; int32_t((seen = exchange.arrivals.read()) - number * uint32_t(ranks)) < 0;) {
    exchange.arrivals.wait(seen, context.spin);
  }
  co_yield each_row(rows, width, receive);
}
