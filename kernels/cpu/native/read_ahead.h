// A decoding step is bound by memory, which would stand idle between two matmuls. So a thread that waits prefetches
// the weights that it will multiply next.
#pragma once
#include "matmul.h"

class ReadAhead {
 public:
  ReadAhead(int thread, int threads) : thread_(thread), threads_(threads), transient_(weights_are_transient(threads)) {}

  // Goes on where it stopped, if these are the same weights.
  void aim(Upcoming weights) {
    if (weights.data != weights_.data) weights_ = weights, done_ = 0;
  }

  // Takes a fraction of a microsecond. False once there is nothing left to fetch.
  bool advance() {
    const Index stream = weights_.bytes / kStreams, share = stream / threads_;
    if (done_ >= std::min(share, kMostBytes / kStreams)) return false;
    const uint8_t* first = weights_.data + thread_ * share + done_;
    for (Index line = 0; line < kStepBytes; line += 64) {
      UNROLL for (int i = 0; i < kStreams; i++) prefetch_weights<kStreams>(first + i * stream + line, transient_);
    }
    done_ += kStepBytes;
    return true;
  }

 private:
  static constexpr Index kStepBytes = 1 << 10, kMostBytes = 512 << 10;  // what an L2 cache can keep

  const int thread_, threads_;
  const bool transient_;
  Upcoming weights_;
  Index done_ = 0;
};
