// What both arithmetics of bidirectional attention share. Each lane holds one query, so no sum crosses lanes. A query
// takes its run's keys in blocks that count from the run's start, whichever queries are beside it.
#pragma once
#include "cache.h"
#include "lanes.h"
#include "runs.h"

class BidirectionalCall {
 public:
  explicit BidirectionalCall(Arguments& in) : qkv_(in.matrix()), heads_(in), runs_(in), out_(in.matrix()) {
    scale_ = in.real_or(1 / __builtin_sqrtf(heads_.dim));
    reach_ = std::min(in.integer_or(kAnyDistance), kAnyDistance);
    if (!in.skip_none()) bias_ = in.matrix();
    integer_ = in.integer();
    require(qkv_.columns == (heads_.query + 2 * heads_.kv) * heads_.dim && out_.columns == heads_.query * heads_.dim,
            "the matrices do not fit the heads");
    require(runs_.end() <= std::min(qkv_.tokens, out_.tokens), "more live rows than a tensor has");
    require(reach_ >= 0, "the reach is negative");
    require(!bias_.data || (bias_.tokens == heads_.query && bias_.columns % 2), "the bias is misshapen");
  }

  bool takes_integers() const { return integer_ && !adjusted() && heads_.dim <= kMaxIntegerDim; }

 protected:
  static constexpr Index kAnyDistance = 1L << 31, kMaxIntegerDim = 128;

  bool adjusted() const { return bias_.data || reach_ < kAnyDistance; }

  Matrix<float> qkv_;
  Heads heads_;
  Runs runs_;
  Matrix<float> out_, bias_ = {};
  float scale_;
  Index reach_;
  bool integer_;
};

// A task is one head of a piece of a run's queries.
class BidirectionalTasks : protected BidirectionalCall {
 public:
  Index num_tasks() const { return num_pieces_ * heads_.query; }

 protected:
  static constexpr Index kKeyBlock = 64;  // changing it changes results
  // The peak of no scores. Being finite, it makes a block that a query cannot see an exact no-op.
  static constexpr float kNoScore = -1e30f;

  struct Piece {
    int32_t run, first;
  };

  // Pieces are shorter than `most_rows` where threads would otherwise be idle.
  BidirectionalTasks(Context& context, const BidirectionalCall& call, Index most_rows)
      : BidirectionalCall(call),
        piece_rows_(std::min(round_up(runs_.end() * heads_.query / (2 * context.threads) + 1, 96), most_rows)),
        pieces_(context.take<Piece>(runs_.end())) {
    for (Index run = 0; run < runs_.count; run++) {
      for (Index first = 0; first < runs_.length(run); first += piece_rows_) {
        pieces_[num_pieces_++] = {int32_t(run), int32_t(first)};
      }
    }
  }

  Index end_of(Index run, Index first) const { return std::min(first + piece_rows_, runs_.length(run)); }

  // The outputs of a vector of queries from `row` on, short of `end`. `total(d)` is asked up to a multiple of kLanes.
  template <class Total>
  INLINE void write(Index row, Index end, Index head, Vec mass, Total total) const {
    const Vec inverse = 1.0f / mass;
    for (Index d = 0, dim = heads_.dim; d < dim; d += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = total(d + i) * inverse;
      interleave(square);
      UNROLL for (int lane = 0; lane < kLanes; lane++) {
        if (row + lane < end) store_up_to(out_[row + lane] + head * dim + d, square[lane], dim - d);
      }
    }
  }

  Index piece_rows_, num_pieces_ = 0;
  Piece* pieces_;
};
