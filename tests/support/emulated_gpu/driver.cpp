// The calls of NVIDIA's driver and runtime that TVM and tunefleet make, on the CPU.
//
// Device memory can be touched only by kernels and copies, and ends at a guard page. A kernel that
// faults leaves an error that every later call returns, as on a GPU. Threads are coroutines.
#include <dlfcn.h>
#include <elf.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "gpus.h"
#include "threads.h"

Index threadIdx, blockIdx, blockDim, gridDim;
unsigned emulated_lane;
uint64_t emulated_exchange[32];
unsigned char* emulated_dynamic_shared;

namespace {

enum Status { ok = 0, invalid = 1, no_device = 100, no_binary = 209, illegal_address = 700 };
constexpr size_t page = 4096, stack_bytes = 256 << 10, shared_without_asking = 48 << 10;

struct Launch { Index grid, block; unsigned shared_bytes; void* stream; };
struct Thread { ucontext_t context; Wait waits; };
struct Allocation { char* base; size_t bytes; };
struct Recorded { Launch launch; Kernel* kernel; std::vector<uint64_t> arguments; };
using Graph = std::vector<Recorded>;

Graph* capturing;
int sticky = ok;
std::map<void*, Allocation> allocations;
std::map<Kernel*, unsigned> allowed_shared;
Thread threads[1024], *current;
ucontext_t scheduler;
Kernel* running;
void** running_arguments;
sigjmp_buf faulted;

std::vector<const Model*> visible() {
  const char* wanted = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<const Model*> found;
  for (const Model& model : models)
    if (!wanted || strstr(wanted, model.uuid_text)) found.push_back(&model);
  return found;
}

struct Unprotected {
  Unprotected() { set(PROT_READ | PROT_WRITE); }
  ~Unprotected() { set(PROT_NONE); }
  static void set(int access) {
    for (auto& [_, each] : allocations) mprotect(each.base, each.bytes, access);
  }
};

void thread_main() {
  running->run(running_arguments);
  current->waits = Wait::ended;
}

// Until each of its threads has ended or waits for the block. True if any waits.
bool run_warp(unsigned first, unsigned end) {
  bool waits_for_block = false;
  for (bool again = true; again;) {
    again = false;
    for (unsigned n = first; n < end; n++) {
      current = &threads[n];
      if (current->waits == Wait::block || current->waits == Wait::ended) continue;
      threadIdx = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
      emulated_lane = n - first;
      swapcontext(&scheduler, &current->context);
      again |= current->waits == Wait::warp;
      waits_for_block |= current->waits == Wait::block;
    }
  }
  return waits_for_block;
}

// Warps take their turns in both orders, so that a missing barrier shows.
void run_block(unsigned count, bool backwards) {
  static char* stacks = (char*)mmap(0, 1024 * stack_bytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  for (unsigned n = 0; n < count; n++) {
    getcontext(&threads[n].context);
    threads[n].context.uc_stack = {stacks + n * stack_bytes, 0, stack_bytes};
    threads[n].context.uc_link = &scheduler;
    threads[n].waits = Wait::none;
    makecontext(&threads[n].context, thread_main, 0);
  }
  for (bool again = true; again;) {
    again = false;
    unsigned warps = (count + 31) / 32;
    for (unsigned turn = 0; turn < warps; turn++) {
      unsigned first = 32 * (backwards ? warps - 1 - turn : turn);
      again |= run_warp(first, std::min(first + 32, count));
    }
    for (unsigned n = 0; n < count; n++)
      if (threads[n].waits == Wait::block) threads[n].waits = Wait::none;
  }
}

void run_grid(const Launch& launch) {
  alignas(1024) static unsigned char dynamic_shared[256 << 10];
  emulated_dynamic_shared = dynamic_shared;
  memset(dynamic_shared, 0xff, sizeof dynamic_shared);
  gridDim = launch.grid, blockDim = launch.block;
  for (unsigned n = 0; n < gridDim.x * gridDim.y * gridDim.z; n++) {
    blockIdx = {n % gridDim.x, n / gridDim.x % gridDim.y, n / gridDim.x / gridDim.y};
    memset(dynamic_shared, 0xff, launch.shared_bytes);
    memset(running->shared_begin, 0xff, running->shared_end - running->shared_begin);
    run_block(blockDim.x * blockDim.y * blockDim.z, n % 2);
  }
  for (size_t n = launch.shared_bytes; n < sizeof dynamic_shared; n++)
    if (dynamic_shared[n] != 0xff) sticky = illegal_address;
}

const char* describe(int status) {
  switch (status) {
    case no_device: return "no CUDA-capable device is detected";
    case no_binary: return "no kernel image is available for execution on the device";
    case illegal_address: return "an illegal memory access was encountered";
    default: return "invalid argument";
  }
}

double now_ms() {
  using namespace std::chrono;
  return duration<double, std::milli>(steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void emulated_wait(Wait kind) {
  current->waits = kind;
  swapcontext(&current->context, &scheduler);
}

extern "C" {

int cuInit(unsigned) { return visible().empty() ? no_device : ok; }
int cuDriverGetVersion(int* version) { return *version = driver_version, ok; }
int cuDeviceGetCount(int* count) { return *count = visible().size(), ok; }
int cuDeviceGet(int* device, int index) { return *device = index, ok; }
int cuDeviceGetName(char* name, int, int device) { return strcpy(name, visible()[device]->name), ok; }
int cuDeviceGetUuid_v2(char* uuid, int device) {
  return memset(uuid, visible()[device]->uuid_byte, 16), ok;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  auto& known = visible()[device]->attributes;
  return known.count(attribute) ? (*value = known.at(attribute), ok) : invalid;
}
int cuGetErrorString(int status, const char** text) { return *text = describe(status), ok; }
int cuGetErrorName(int status, const char** text) { return *text = describe(status), ok; }

// A cubin cannot run here. Its source has been compiled for the CPU, under the cubin's hash.
int cuModuleLoadData(void** module, const unsigned char* image) {
  auto* header = (const Elf64_Ehdr*)image;
  if (memcmp(image, ELFMAG, SELFMAG) || header->e_machine != EM_CUDA) return invalid;
  uint64_t hash = 0;
  for (size_t n = 0; n < header->e_shoff; n++) hash = (hash * 257 + image[n]) % 36028797018963913;
  *module = dlopen((std::string(folder) + "/" + std::to_string(hash) + ".so").c_str(), RTLD_NOW);
  return *module ? sticky : no_binary;
}
int cuModuleUnload(void* module) { return dlclose(module); }
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  *kernel = (Kernel*)dlsym(module, (std::string("emulated_") + name).c_str());
  if (!*kernel) return invalid;
  return allowed_shared[*kernel] = shared_without_asking - (*kernel)->static_shared_bytes, ok;
}
int cuFuncSetAttribute(Kernel* kernel, int, int bytes) {
  if (bytes + kernel->static_shared_bytes > visible()[0]->attributes.at(97)) return invalid;
  return allowed_shared[kernel] = bytes, ok;
}

int cuLaunchKernelEx(const Launch* launch, Kernel* kernel, void** arguments, void**) {
  if (sticky) return sticky;
  if (launch->block.x * launch->block.y * launch->block.z > 1024) return invalid;
  if (launch->shared_bytes > allowed_shared[kernel]) return invalid;
  if (capturing) {
    if (!launch->stream) return invalid;
    capturing->push_back({*launch, kernel});
    for (unsigned n = 0; n < kernel->parameters; n++)
      capturing->back().arguments.push_back(*(uint64_t*)arguments[n]);
    return ok;
  }
  running = kernel, running_arguments = arguments;
  Unprotected access;
  const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  struct sigaction trap = {}, before[4];
  trap.sa_handler = [](int) { siglongjmp(faulted, 1); };
  for (int n = 0; n < 4; n++) sigaction(faults[n], &trap, &before[n]);
  if (sigsetjmp(faulted, 1)) sticky = illegal_address;
  else run_grid(*launch);
  for (int n = 0; n < 4; n++) sigaction(faults[n], &before[n], nullptr);
  return ok;
}

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count), cuInit(0); }
int cudaGetDevice(int* device) { return *device = 0, cuInit(0); }
int cudaSetDevice(int device) { return device < (int)visible().size() ? ok : no_device; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
const char* cudaGetErrorString(int status) { return describe(status); }
const char* cudaGetErrorName(int status) { return describe(status); }
int cudaGetLastError() { return sticky; }
int cudaPeekAtLastError() { return sticky; }
int cudaStreamSynchronize(void*) { return capturing ? invalid : sticky; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 8ul << 30, sticky; }

int cudaMalloc(void** pointer, size_t bytes) {
  size_t aligned = (bytes + 255) / 256 * 256, pages = (aligned + page - 1) / page * page;
  char* base = (char*)mmap(0, pages + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[*pointer = base + pages - aligned] = {base, pages};
  return sticky;
}
int cudaFree(void* pointer) {
  if (auto each = allocations.extract(pointer)) munmap(each.mapped().base, each.mapped().bytes + page);
  return sticky;
}
int cudaMallocHost(void** pointer, size_t bytes) { return posix_memalign(pointer, page, bytes), sticky; }
int cudaFreeHost(void* pointer) { return free(pointer), sticky; }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) {
  if (capturing) return invalid;
  Unprotected access;
  return memcpy(to, from, bytes), sticky;
}
int cudaMemsetAsync(void* to, int value, size_t bytes, void*) {
  Unprotected access;
  return memset(to, value, bytes), sticky;
}

int cudaEventCreate(double** event) { return *event = new double, sticky; }
int cudaEventDestroy(double* event) { return delete event, sticky; }
int cudaEventRecord(double* event, void*) { return *event = now_ms(), sticky; }
int cudaEventSynchronize(double*) { return sticky; }
int cudaEventElapsedTime(float* ms, double* start, double* end) { return *ms = *end - *start, sticky; }

int cudaStreamCreate(void** stream) { return *stream = &sticky, sticky; }
int cudaStreamDestroy(void*) { return sticky; }
int cudaStreamBeginCapture(void*, int) { return capturing = new Graph, sticky; }
int cudaStreamEndCapture(void*, Graph** graph) { return *graph = capturing, capturing = nullptr, sticky; }
int cudaGraphInstantiate(Graph** copy, Graph* graph) { return *copy = new Graph(*graph), sticky; }
int cudaGraphDestroy(Graph* graph) { return delete graph, sticky; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, sticky; }
int cudaGraphLaunch(Graph* graph, void*) {
  for (Recorded& each : *graph) {
    std::vector<void*> arguments;
    for (uint64_t& value : each.arguments) arguments.push_back(&value);
    cuLaunchKernelEx(&each.launch, each.kernel, arguments.data(), nullptr);
  }
  return sticky;
}

#define UNUSED(name) int name() { return invalid; }
UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaGetDeviceProperties) UNUSED(cudaMemcpyPeerAsync)
UNUSED(cudaStreamCreateWithFlags) UNUSED(cudaStreamWaitEvent)
}
