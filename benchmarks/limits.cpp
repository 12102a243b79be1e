// Prints what this machine can do at best on the cores that the process may use: bytes read a second, then float32
// operations a second. It is built for the machine at hand, and shares nothing with the kernels that it judges.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr size_t kWidth = 64;
#elif defined(__AVX__)
constexpr size_t kWidth = 32;
#else
constexpr size_t kWidth = 16;
#endif
using Vec = float __attribute__((vector_size(kWidth)));

// Runs `work(thread)` on every core, a few times over, and gives the shortest time in seconds.
template <class Work>
double best_seconds(size_t threads, Work work) {
  std::chrono::duration<double> best{1e9};
  for (int round = 0; round < 5; round++) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::jthread> team;
    for (size_t thread = 0; thread < threads; thread++) team.emplace_back(work, thread);
    team.clear();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// Advances independent chains, enough of them to fill every pipe, and keeps the compiler from dropping the result.
template <size_t Chains, class Step>
void run_chains(size_t steps, Step step) {
  Vec chains[Chains];
  for (size_t chain = 0; chain < Chains; chain++) chains[chain] = Vec{} + float(chain);
  for (size_t i = 0; i < steps; i++) {
#pragma GCC unroll 16
    for (size_t chain = 0; chain < Chains; chain++) chains[chain] = step(chains[chain], chain, i);
  }
  Vec total{};
  for (size_t chain = 0; chain < Chains; chain++) total += chains[chain];
  [[maybe_unused]] volatile Vec kept = total;
}

int main() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  const size_t threads = CPU_COUNT(&cores), bytes = size_t(2) << 30, steps = 40'000'000;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 0, bytes);

  const size_t run = bytes / kWidth / threads / 8;
  double reading = best_seconds(threads, [=](size_t thread) {
    const Vec* own = static_cast<const Vec*>(memory) + thread * 8 * run;
    run_chains<8>(run, [=](Vec sum, size_t chain, size_t i) { return sum + own[chain * run + i]; });
  });
  double computing = best_seconds(
      threads, [=](size_t) { run_chains<12>(steps, [](Vec x, size_t, size_t) { return x * 0.9f + 0.3f; }); });
  std::printf("%g %g\n", bytes / reading, threads * steps * 12 * 2 * (kWidth / sizeof(float)) / computing);
}
