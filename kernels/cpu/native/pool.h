// Persistent threads that run an op's batches of tasks. The calling thread is one of them.
//
// Each thread starts on its own run of consecutive tasks, so that its reads continue from one task into the next, and
// then takes from the far end of the others' runs. A thread that the system has paused holds up one task at most.
#pragma once
#include <exception>
#include <thread>
#include <vector>

#include "op.h"
#include "read_ahead.h"
#include "waiting.h"

class Pool {
 public:
  Pool(int threads, std::chrono::nanoseconds spin) : threads(threads), spin(spin), runs_(threads) {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back([=, this] { work_until(closed_, thread); });
  }

  ~Pool() {
    closed_ = true;
    news_.raise();
    for (std::thread& worker : workers_) worker.join();
  }

  // One caller at a time. Rethrows what the op throws.
  void run(Op op) {
    op_ = &op;
    finished_ = false;
    advance(0);
    work_until(finished_, 0);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  const int threads;
  const std::chrono::nanoseconds spin;

 private:
  struct Span {
    uint32_t begin, end;
  };
  struct alignas(64) Run {
    std::atomic<Span> left{};
  };

  void work_until(const std::atomic<bool>& done, int thread) {
    ReadAhead ahead(thread, threads);
    for (uint32_t seen = news_.read(); !done; seen = news_.read()) {
      Index count = work(thread);
      if (count) ahead.aim(tasks_->upcoming);
      if (count && unfinished_.fetch_sub(count) == count) {
        advance(thread);
      } else {
        while (news_.read() == seen && ahead.advance()) continue;
        news_.wait(seen, spin);
      }
    }
  }

  // Once a task is claimed, the batch cannot change until this thread has reported it.
  Index work(int thread) {
    Index count = 0;
    for (int turn = 0; turn < threads; turn++) {
      std::atomic<Span>& left = runs_[(thread + turn) % threads].left;
      for (Span span = left.load(); span.begin < span.end; span = left.load()) {
        Span rest = turn ? Span{span.begin, span.end - 1} : Span{span.begin + 1, span.end};
        if (!left.compare_exchange_weak(span, rest)) continue;
        tasks_->run(turn ? rest.end : span.begin, thread);
        count++;
      }
    }
    return count;
  }

  void advance(int thread) {
    try {
      while (const Tasks* tasks = op_->next()) {
        if (tasks->shared && tasks->count > 1 && threads > 1) return publish(tasks);
        for (Index task = 0; task < tasks->count; task++) tasks->run(task, thread);
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
    finished_ = true;
    if (thread) news_.raise();
  }

  void publish(const Tasks* tasks) {
    Index count = tasks->count;
    tasks_ = tasks;
    unfinished_ = count;
    for (int thread = 0; thread < threads; thread++) {
      Span span{uint32_t(count * thread / threads), uint32_t(count * (thread + 1) / threads)};
      // An empty run is left alone: by now the others may be on to the next batch.
      if (span.begin < span.end) runs_[thread].left = span;
    }
    news_.raise();
  }

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  Op* op_ = nullptr;
  const Tasks* tasks_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> finished_ = false, closed_ = false;
  alignas(64) std::atomic<Index> unfinished_ = 0;
  Signal news_;
};
