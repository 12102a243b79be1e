// An op is a coroutine: it checks its arguments, then yields each batch of independent tasks to the thread pool.
// Whichever thread finishes a batch resumes it, so no thread is special and none is waited for without cause.
#pragma once
#include <chrono>
#include <coroutine>
#include <utility>

#include "arguments.h"

// The weights of a later op.
struct Upcoming {
  const uint8_t* data = nullptr;
  Index bytes = 0;
};

// Refers to `body(task, thread)`, which must outlive it and not throw.
struct Tasks {
  Tasks() = default;

  template <class Body>
  Tasks(Index count, const Body& body)
      : count(count),
        body_(&body),
        call_([](const void* body, Index task, int thread) { (*static_cast<const Body*>(body))(task, thread); }) {}

  // Sharing out a few microseconds of work costs more than it saves.
  Tasks shared_if(bool worthwhile) const {
    Tasks tasks = *this;
    tasks.shared = worthwhile;
    return tasks;
  }

  void run(Index task, int thread) const { call_(body_, task, thread); }

  Index count = 0;
  bool shared = true;
  Upcoming upcoming;

 private:
  const void* body_ = nullptr;
  void (*call_)(const void*, Index, int) = nullptr;
};

// One task a row, shared out if the rows hold enough elements.
template <class Body>
Tasks each_row(Index rows, Index columns, const Body& body) {
  return Tasks(rows, body).shared_if(rows * columns > 16384);
}

class Op {
 public:
  struct promise_type {
    Tasks tasks;
    Op get_return_object() { return Op(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(Tasks next) {
      tasks = next;
      return {};
    }
    void return_void() {}
    void unhandled_exception() { throw; }
  };

  Op() = default;
  Op(Op&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Op& operator=(Op other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Op() {
    if (handle_) handle_.destroy();
  }

  // The next batch, or null at the end.
  const Tasks* next() {
    if (!handle_ || handle_.done()) return nullptr;
    handle_.resume();
    return handle_.done() ? nullptr : &handle_.promise().tasks;
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Op(Handle handle) : handle_(handle) {}
  Handle handle_;
};

// What an op may use beyond its arguments. Each op gets its own copy, and so the whole of the scratch memory.
struct Context {
  int threads;
  std::chrono::nanoseconds spin;
  Array<uint8_t> scratch;

  template <class T>
  bool has_room(Index count) const {
    return round_up(count * sizeof(T), 64) <= scratch.size;
  }

  template <class T>
  T* take(Index count) {
    require(has_room<T>(count), "the step is larger than the extent that was reserved");
    Index bytes = round_up(count * sizeof(T), 64);
    scratch.size -= bytes;
    return reinterpret_cast<T*>(std::exchange(scratch.data, scratch.data + bytes));
  }
};
