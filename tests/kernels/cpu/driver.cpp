// Runs programs that arrive on stdin with their memory, and sends that memory back. It lets the kernel cases reach a
// build that Python cannot load: one for another architecture, or under a sanitizer.
#include <cstdio>
#include <cstdlib>

#include "../../../kernels/cpu/native/library.cpp"

static void receive(void* to, size_t size) {
  if (size && fread(to, 1, size, stdin) != size) std::_Exit(0);
}

static int64_t receive_number() {
  int64_t number;
  receive(&number, sizeof number);
  return number;
}

int main(int, char** argv) {
  void* runtime = lockstep_open(std::atoi(argv[1]), 1000);
  for (;;) {
    // Each storage is an allocation of its own, so that a stray access is caught. The first is the scratch memory.
    std::vector<std::pair<char*, size_t>> storages(receive_number());
    for (auto& [data, size] : storages) {
      size = receive_number();
      data = static_cast<char*>(operator new(size, std::align_val_t(64)));
      if (&data != &storages[0].first) receive(data, size);
    }
    std::vector<Argument> program(receive_number());
    receive(program.data(), program.size() * sizeof(Argument));
    for (Argument& argument : program) {
      if (argument.type < Type::F32) continue;
      char* start = storages[receive_number()].first;
      argument.value = reinterpret_cast<int64_t>(start + receive_number());
    }
    const char* error = lockstep_run(runtime, program.data(), program.size());
    std::printf("%s\n", error ? error : "");
    for (auto& [data, size] : storages) {
      if (&data != &storages[0].first) fwrite(data, 1, size, stdout);
      operator delete(data, std::align_val_t(64));
    }
    fflush(stdout);
  }
}
