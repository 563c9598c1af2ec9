// What the emulated driver offers to kernels.
#pragma once
#include <cstdint>

struct Index { unsigned x, y, z; };
enum class Wait { none, warp, block, ended };

extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned emulated_lane;
extern uint64_t emulated_exchange[32];
extern unsigned char* emulated_dynamic_shared;
void emulated_wait(Wait);

struct Kernel {
  void (*run)(void** arguments);
  char *shared_begin, *shared_end;
  unsigned static_shared_bytes, parameters;
};
