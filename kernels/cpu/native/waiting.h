// A counter that threads, or processes that share its memory, wait on: spinning first, then asleep.
#pragma once
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

class alignas(64) Signal {
 public:
  uint32_t read() const { return count_.load(); }

  void raise() {
    count_.fetch_add(1);
    if (sleepers_.load()) syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns once the count is no longer `seen`.
  void wait(uint32_t seen, std::chrono::nanoseconds spin) {
    auto deadline = std::chrono::steady_clock::now() + spin;
    do {
      for (int i = 0; i < 16; i++) {
        if (read() != seen) return;
        relax();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    sleepers_.fetch_add(1);
    while (read() == seen) syscall(SYS_futex, &count_, FUTEX_WAIT, seen, nullptr, nullptr, 0);
    sleepers_.fetch_sub(1);
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<uint32_t> count_ = 0, sleepers_ = 0;
};
