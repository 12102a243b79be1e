// The C ABI, free of libtorch and of Python. This file is compiled once for each instruction set: see `flags/`.
#include <sys/auxv.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "attention.h"
#include "bidirectional.h"
#include "experts.h"
#include "gather.h"
#include "head_matmul.h"
#include "images.h"
#include "latent.h"
#include "mamba.h"
#include "matmul.h"
#include "ngrams.h"
#include "packing.h"
#include "pool.h"
#include "recurrent.h"
#include "rounding.h"
#include "rows.h"
#include "sampling.h"
#include "sparse_attention.h"
#include "streams.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

#define OP(name) {#name, name}
constexpr std::pair<const char*, Op (*)(Context, Arguments)> kOps[] = {OP(pack),
                                                                       OP(quantize),
                                                                       OP(pack_groups),
                                                                       OP(pack_blocks),
                                                                       OP(round_to_groups),
                                                                       OP(round_to_blocks),
                                                                       OP(load_tokens),
                                                                       OP(embed),
                                                                       OP(add_norm),
                                                                       OP(norm),
                                                                       OP(add),
                                                                       OP(multiply),
                                                                       OP(rescale),
                                                                       OP(matmul),
                                                                       OP(rope_and_store),
                                                                       OP(attention),
                                                                       OP(store_latent),
                                                                       OP(head_matmul),
                                                                       OP(latent_attention),
                                                                       OP(rope_and_store_index),
                                                                       OP(select_groups),
                                                                       OP(sparse_attention),
                                                                       OP(route),
                                                                       OP(expert_matmul),
                                                                       OP(combine_experts),
                                                                       OP(take_rows),
                                                                       OP(put_rows),
                                                                       OP(sample),
                                                                       OP(gather),
                                                                       OP(convolve),
                                                                       OP(delta_rule),
                                                                       OP(selective_scan),
                                                                       OP(add_to_streams),
                                                                       OP(blend_streams),
                                                                       OP(offer_to_streams),
                                                                       OP(recent_tokens),
                                                                       OP(embed_ngrams),
                                                                       OP(rope),
                                                                       OP(bidirectional_attention),
                                                                       OP(pool),
                                                                       OP(normalize),
                                                                       OP(clamp),
                                                                       OP(activate),
                                                                       OP(patchify),
                                                                       OP(mix_rows),
                                                                       OP(convolve_rows),
                                                                       OP(place_rows)};

struct Runtime {
  Pool pool;
  const char* running = "";
  std::string error = {};
};

// A call is an op's number, its argument count, and the arguments.
struct Call {
  explicit Call(Arguments& program) : number(program.integer()), arguments(program.split(program.integer())) {
    require_index(number, std::size(kOps), "there is no such op");
  }

  Index number;
  Arguments arguments;
};

// Those of the first dense product among these calls.
Upcoming first_weights(Arguments calls) {
  while (!calls.empty()) {
    Call call(calls);
    if (kOps[call.number].second != matmul) continue;
    call.arguments.any();
    const Argument& packed = call.arguments.any();
    auto format = std::ranges::find(kWeightFormats, packed.type, &WeightFormat::type);
    if (format == std::end(kWeightFormats)) break;  // the op itself will refuse it
    return {reinterpret_cast<const uint8_t*>(packed.value), Arguments::elements(packed) * format->width};
  }
  return {};
}

// A program is the scratch tensor, then any number of calls.
Op run_program(Runtime& runtime, Arguments program) {
  Context context{runtime.pool.threads, runtime.pool.spin, program.array<uint8_t>()};
  Upcoming upcoming;
  while (!program.empty()) {
    auto [number, arguments] = Call(program);
    runtime.running = kOps[number].first;
    if (kOps[number].second == matmul) upcoming = first_weights(program);
    Op op = kOps[number].second(context, arguments);
    while (const Tasks* tasks = op.next()) {
      Tasks batch = *tasks;
      batch.upcoming = upcoming;
      co_yield batch;
    }
  }
}

}  // namespace

// Ask this of the portable library: the others may use their instructions as soon as they load.
EXPORT bool lockstep_cpu_supports(const char* isa) {
  std::string_view name = isa;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  if (name == "avx2") return avx2;
  if (name == "avxvnni") return avx2 && __builtin_cpu_supports("avxvnni");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (name == "avx512") return avx512;
  if (name == "avx512vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  if (name == "neon") return true;
  if (name == "neondot") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return name == "portable";
}

// Null past the last op.
EXPORT const char* lockstep_op_name(size_t number) { return number < std::size(kOps) ? kOps[number].first : nullptr; }

EXPORT void* lockstep_open(int threads, int64_t spin_ns) {
  return new Runtime{Pool(threads, std::chrono::nanoseconds(spin_ns))};
}

EXPORT void lockstep_close(void* runtime) { delete static_cast<Runtime*>(runtime); }

// Returns null, or what was wrong with the call at which the program stopped.
EXPORT const char* lockstep_run(void* handle, const Argument* program, int64_t count) {
  Runtime& runtime = *static_cast<Runtime*>(handle);
  try {
    runtime.pool.run(run_program(runtime, Arguments(program, count)));
    return nullptr;
  } catch (const std::exception& error) {
    runtime.error = std::string(runtime.running) + ": " + error.what();
    return runtime.error.c_str();
  }
}

struct Callback {
  void* handle;
  const Argument* program;
  int64_t count;
};

// For a GPU's driver, which passes one pointer and takes no error. The kernels after it would read stale rows.
EXPORT void lockstep_run_or_abort(const Callback* call) {
  if (const char* error = lockstep_run(call->handle, call->program, call->count)) {
    std::fprintf(stderr, "%s\n", error);
    std::abort();
  }
}
