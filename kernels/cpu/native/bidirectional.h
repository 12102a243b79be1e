// Attention without a cache.
#pragma once
#include "bidirectional_float.h"
#include "bidirectional_integer.h"

template <class Arithmetic>
Op attend_both_ways(Context context, BidirectionalCall call) {
  const Arithmetic attention(context, call);
  auto body = [&](Index task, int) { attention.attend(task); };
  co_yield Tasks(attention.num_tasks(), body);
}

inline Op bidirectional_attention(Context context, Arguments in) {
  const BidirectionalCall call(in);
  return (call.takes_integers() ? attend_both_ways<IntegerBidirectional>
                                : attend_both_ways<FloatBidirectional>)(context, call);
}
