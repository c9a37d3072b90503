// CUDA's runtime and driver, over host memory: the calls that CuPy makes, under their own names.
//
// Wherever CUDA leaves a choice, this takes the one that is worst for a careless program. Work runs
// as late as it may, host memory is read only when its copy runs, and freed memory is wiped at once.

#include <dlfcn.h>
#include <fcntl.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "launch.h"

// ---- What tests set and read. runtime.py declares the same two structures. ----

enum IpcFault { IPC_WORKS, NO_HANDLE, NO_ACCESS, OTHER_MEMORY };

struct Settings {
  long cards;
  long capability;  // 90 is compute capability 9.0
  long card_bytes;
  long eager;       // whether non-blocking streams run their work at once
  long delay_us;    // before each piece of work
  long failure;     // an error that all later calls return, as after an illegal address
  long ipc_fault;
} settings;

struct Counts {
  long launches;
  long fences;            // events that were polled
  long synchronisations;  // calls that blocked the host
  long device_switches;
  long to_host, to_device, allocated;  // bytes
  long pinned_allocations;
  long to_mpi;  // arrays
} counts;

Index gridDim{1, 1, 1}, blockDim{1, 1, 1}, blockIdx, threadIdx;

namespace {

enum Status {
  OK = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  ALREADY_MAPPED = 208,
  NO_PEER_ACCESS = 217,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  NOT_SUPPORTED = 801,
};

const int MOST_CARDS = 8;

// A new thread is on card 0, and has no context until it first uses a card.
thread_local int card;
thread_local bool has_context;

// Each call that uses a card begins with this. One lock serves all, since threads share streams.
std::recursive_mutex lock;
#define USES_CARD                     \
  std::lock_guard held(lock);         \
  has_context = true;                 \
  if (settings.failure) return settings.failure

[[noreturn]] void fail(const char* what) {
  fprintf(stderr, "CUDA emulator: %s\n", what);
  abort();
}

// ---- Streams and events ----

// Work that runs in order. A place in it is the number of pieces given before.
struct Queue {
  std::deque<std::function<void()>> work;
  long given = 0, done = 0;
  bool is_non_blocking = false;
  bool is_held = false;  // polling does not make it run

  void run_until(long place) {
    while (done < place) {
      auto piece = std::move(work.front());
      work.pop_front();
      if (settings.delay_us) usleep(settings.delay_us);
      piece();
      done++;
    }
  }
  void finish() { run_until(given); }
};

// Blocking streams are ordered with their card's default stream, so they share its queue.
struct Stream {
  Queue* queue;
  int card;
};

struct Event {
  int card;
  Queue* queue = nullptr;
  long place = 0;
  int polls = 0;
};

const int POLLS_UNTIL_DONE = 3;  // so that a program which asks only once goes wrong

std::deque<Queue>& queues = *new std::deque<Queue>(MOST_CARDS);  // the default streams' come first

Stream stream_of(Stream* handle) {
  const bool is_default = size_t(handle) <= 2;  // null, cudaStreamLegacy or cudaStreamPerThread
  return is_default ? Stream{&queues[card], card} : *handle;
}

int give(Stream* handle, std::function<void()> piece) {
  Queue& queue = *stream_of(handle).queue;
  queue.work.push_back(std::move(piece));
  queue.given++;
  if (settings.eager && queue.is_non_blocking && !queue.is_held) queue.finish();
  return OK;
}

void finish_all() {
  for (Queue& queue : queues) queue.finish();
}

// ---- Memory ----

// All memory is part of one sparse file, which other processes can map as CUDA IPC does.
// No address is used twice, so a late kernel that reads freed memory gets zeros.
struct Arena {
  static const size_t BYTES = size_t(1) << 40, PAGE = 4096;
  int file = memfd_create("emulated cards", MFD_CLOEXEC);
  char* start;
  size_t used = PAGE;

  Arena() {
    if (ftruncate(file, BYTES)) fail("cannot make the file of the cards' memory");
    start = (char*)mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    madvise(start, BYTES, MADV_DONTDUMP);
  }
  static size_t in_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }
  char* take(size_t bytes) { return start + std::exchange(used, used + in_pages(bytes)); }
  void wipe(char* at, size_t bytes) { madvise(at, in_pages(bytes), MADV_REMOVE); }
} arena;

enum Kind { PAGEABLE, PINNED, DEVICE };  // the numbers of cudaMemoryType

struct IpcHandle {
  int process, file;
  size_t offset, bytes;
  unsigned char rest[40];  // real handles have bytes of all values
};

struct Allocation {
  size_t bytes = 0;
  Kind kind = PAGEABLE;
  int card = -2;
  int opened_file = -1;  // for memory of another process, with its handle
  IpcHandle handle{};
};

std::map<char*, Allocation>& allocations = *new std::map<char*, Allocation>;

Allocation allocation_at(char* at) {
  auto found = allocations.upper_bound(at);
  if (found == allocations.begin()) return {};
  --found;
  return at < found->first + found->second.bytes ? found->second : Allocation{};
}

// The start of new memory is garbage. All of a large block would take too long.
void spoil(char* at, size_t bytes) { memset(at, 0xA5, std::min(bytes, size_t(1) << 20)); }

int allocate(char** at, size_t bytes, Kind kind) {
  if (bytes > size_t(settings.card_bytes)) return OUT_OF_MEMORY;
  *at = bytes ? arena.take(bytes) : nullptr;
  if (bytes) allocations[*at] = {bytes, kind, card}, spoil(*at, bytes);
  return OK;
}

// Whoever opens an IPC handle holds a read lock on its range of the file.
bool lock_range(int file, short type, size_t offset, size_t bytes) {
  struct flock range = {type, SEEK_SET, off_t(offset), off_t(bytes)};
  return fcntl(file, F_OFD_SETLK, &range) == 0;
}

int release(char* at, Kind kind) {
  if (!at) return OK;
  auto found = allocations.find(at);
  if (found == allocations.end() || found->second.kind != kind) return INVALID_VALUE;
  if (!lock_range(arena.file, F_WRLCK, at - arena.start, found->second.bytes))
    fail("memory was freed while another process had it open");
  lock_range(arena.file, F_UNLCK, at - arena.start, found->second.bytes);
  arena.wipe(at, found->second.bytes);
  allocations.erase(found);
  return OK;
}

// ---- Kernels ----

struct Module {
  void* library;
  int card;
};

struct Function {
  const Kernel* kernel;
  int card;
};

const unsigned MOST_THREADS = 1024;

// The threads of a block that meet in __syncthreads, as coroutines. They switch by _longjmp,
// since swapcontext makes a system call each time.
struct Coroutines {
  static const size_t STACK_BYTES = 64 << 10;
  jmp_buf scheduler, threads[MOST_THREADS];
  bool exists[MOST_THREADS], has_ended[MOST_THREADS];
  const Kernel* kernel;
  void** arguments;
} coroutines;

void coroutine() {
  while (true) {
    coroutines.kernel->run_thread(coroutines.arguments);
    coroutines.has_ended[threadIdx.x] = true;
    __syncthreads();
  }
}

// Run the current thread until it ends or comes to a __syncthreads.
void resume() {
  if (_setjmp(coroutines.scheduler)) return;
  if (std::exchange(coroutines.exists[threadIdx.x], true)) _longjmp(coroutines.threads[threadIdx.x], 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(Coroutines::STACK_BYTES), 0, Coroutines::STACK_BYTES};
  makecontext(&context, coroutine, 0);
  setcontext(&context);
}

void run_interleaved(const Kernel& kernel, void** arguments) {
  coroutines.kernel = &kernel;
  coroutines.arguments = arguments;
  memset(coroutines.has_ended, 0, sizeof coroutines.has_ended);
  for (bool any = true; std::exchange(any, false);)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
      if (!coroutines.has_ended[threadIdx.x]) resume(), any = true;
}

void run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, void** arguments) {
  gridDim.x = kernel.threads == ONLY_ONE ? 1 : blocks;
  blockDim.x = kernel.threads == ONLY_ONE ? 1 : threads;
  // The last block runs first, so that one which counts on an earlier block goes wrong.
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;)
    if (kernel.threads == INTERLEAVED)
      run_interleaved(kernel, arguments);
    else
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) kernel.run_thread(arguments);
}

}  // namespace

extern "C" {

void __syncthreads() {
  if (!_setjmp(coroutines.threads[threadIdx.x])) _longjmp(coroutines.scheduler, 1);
}

// ---- For runtime.py ----

int emulator_unsupported() { return NOT_SUPPORTED; }

int emulator_hold(Stream* stream, bool is_held) {
  USES_CARD;
  stream_of(stream).queue->is_held = is_held;
  return OK;
}

// A pool hands out memory that earlier kernels of the same stream may still be writing.
int emulator_spoil(char* at, size_t bytes, Stream* stream) {
  USES_CARD;
  counts.allocated += bytes;
  return give(stream, [=] { spoil(at, bytes); });
}

// ---- Cards ----

int cuInit(unsigned) { return OK; }
int cudaGetLastError() { return settings.failure; }
int cudaDriverGetVersion(int* version) { return *version = 12090, OK; }
int cudaRuntimeGetVersion(int* version) { return *version = 12090, OK; }
int cudaGetDevice(int* found) { return *found = card, OK; }
int cuCtxGetDevice(int* found) { return *found = card, has_context ? OK : INVALID_CONTEXT; }
int cuCtxGetCurrent(size_t* context) { return *context = has_context ? card + 1 : 0, OK; }
int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, OK; }

int cudaGetDeviceCount(int* count) {
  *count = settings.cards;
  return settings.failure ? settings.failure : settings.cards ? OK : NO_DEVICE;
}

int cudaSetDevice(int wanted) {
  if (wanted < 0 || wanted >= settings.cards) return INVALID_DEVICE;
  counts.device_switches += card != wanted || !has_context;
  card = wanted, has_context = true;
  return OK;
}

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 1: return *value = MOST_THREADS, OK;                // threads in a block
    case 5: return *value = 0x7fffffff, OK;                  // blocks in a grid
    case 8: return *value = 48 << 10, OK;                    // shared bytes of a block
    case 10: return *value = 32, OK;                         // threads in a warp
    case 16: return *value = 4, OK;                          // multiprocessors
    case 75: return *value = settings.capability / 10, OK;  // major
    case 76: return *value = settings.capability % 10, OK;  // minor
    default: return *value = 0, OK;
  }
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  USES_CARD;
  return *free = *total = settings.card_bytes, OK;
}

int cudaDeviceSynchronize() {
  USES_CARD;
  counts.synchronisations++;
  return finish_all(), OK;
}

// ---- Streams and events ----

int cudaStreamCreateWithFlags(Stream** stream, unsigned is_non_blocking) {
  USES_CARD;
  Queue* queue = is_non_blocking ? &queues.emplace_back() : &queues[card];
  queue->is_non_blocking = is_non_blocking;
  return *stream = new Stream{queue, card}, OK;
}

int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
int cudaStreamDestroy(Stream*) { return OK; }  // its work still runs when someone waits for it
int cudaStreamIsCapturing(Stream*, int* status) { return *status = 0, OK; }

int cudaStreamSynchronize(Stream* stream) {
  USES_CARD;
  counts.synchronisations++;
  return stream_of(stream).queue->finish(), OK;
}

int cudaStreamQuery(Stream* stream) {
  USES_CARD;
  Queue& queue = *stream_of(stream).queue;
  if (!queue.is_held) queue.finish();
  return queue.work.empty() ? OK : NOT_READY;
}

int cudaEventCreateWithFlags(Event** event, unsigned) {
  USES_CARD;
  return *event = new Event{card}, OK;
}

int cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventDestroy(Event* event) { return delete event, OK; }

int cudaEventRecord(Event* event, Stream* handle) {
  USES_CARD;
  const Stream stream = stream_of(handle);
  if (stream.card != event->card) return INVALID_HANDLE;
  return *event = {stream.card, stream.queue, stream.queue->given}, OK;
}

int cudaEventSynchronize(Event* event) {
  USES_CARD;
  counts.synchronisations++;
  if (event->queue) event->queue->run_until(event->place);
  return OK;
}

int cudaEventQuery(Event* event) {
  USES_CARD;
  counts.fences += !event->polls++;
  if (!event->queue) return OK;
  if (event->polls >= POLLS_UNTIL_DONE && !event->queue->is_held) event->queue->run_until(event->place);
  return event->queue->done < event->place ? NOT_READY : OK;
}

int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  USES_CARD;
  if (!event->queue) return OK;
  return give(stream, [recorded = *event] { recorded.queue->run_until(recorded.place); });
}

// ---- Memory ----

int cudaMalloc(char** at, size_t bytes) {
  USES_CARD;
  return allocate(at, bytes, DEVICE);
}

int cudaFree(char* at) {
  USES_CARD;
  if (at) finish_all();
  return release(at, DEVICE);
}

int cudaHostAlloc(char** at, size_t bytes, unsigned) {
  USES_CARD;
  counts.pinned_allocations++;
  return allocate(at, bytes, PINNED);
}

int cudaFreeHost(char* at) {
  USES_CARD;
  return release(at, PINNED);
}

struct PointerAttributes {
  int kind, card;
  char *on_device, *on_host;
};

int cudaPointerGetAttributes(PointerAttributes* attributes, char* at) {
  USES_CARD;
  const Allocation found = allocation_at(at);
  *attributes = {found.kind, found.card, found.kind == PAGEABLE ? nullptr : at,
                 found.kind == DEVICE ? nullptr : at};
  return OK;
}

int cudaMemcpyAsync(char* target, char* source, size_t bytes, int, Stream* stream) {
  USES_CARD;
  const Kind to = allocation_at(target).kind, from = allocation_at(source).kind;
  if (to != DEVICE) counts.to_host += bytes;
  if (from != DEVICE) counts.to_device += bytes;
  give(stream, [=] { memmove(target, source, bytes); });
  if (to == PAGEABLE) stream_of(stream).queue->finish();  // CUDA blocks for such a copy
  return OK;
}

int cudaMemcpy(char* target, char* source, size_t bytes, int direction) {
  const int status = cudaMemcpyAsync(target, source, bytes, direction, nullptr);
  return status ? status : cudaStreamSynchronize(nullptr);
}

int cudaMemsetAsync(char* at, int value, size_t bytes, Stream* stream) {
  USES_CARD;
  return give(stream, [=] { memset(at, value, bytes); });
}

int cudaMemset(char* at, int value, size_t bytes) { return cudaMemsetAsync(at, value, bytes, nullptr); }

// ---- CUDA IPC ----

int cudaIpcGetMemHandle(IpcHandle* handle, char* at) {
  USES_CARD;
  if (settings.ipc_fault == NO_HANDLE) return NOT_SUPPORTED;
  if (!allocations.count(at)) return INVALID_VALUE;
  *handle = {getpid(), arena.file, size_t(at - arena.start), allocations[at].bytes};
  memset(handle->rest, 0xF0, sizeof handle->rest);
  return OK;
}

int cudaIpcOpenMemHandle(char** at, IpcHandle handle, unsigned) {
  USES_CARD;
  if (settings.ipc_fault == NO_ACCESS) return NO_PEER_ACCESS;
  if (handle.process == getpid()) return INVALID_CONTEXT;
  for (auto& [_, other] : allocations)
    if (!memcmp(&other.handle, &handle, sizeof handle)) return ALREADY_MAPPED;
  const std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 || handle.rest[39] != 0xF0) return INVALID_VALUE;
  lock_range(file, F_RDLCK, handle.offset, handle.bytes);
  const int flags = settings.ipc_fault == OTHER_MEMORY ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  *at = (char*)mmap(nullptr, handle.bytes, PROT_READ | PROT_WRITE, flags, file, handle.offset);
  allocations[*at] = {handle.bytes, DEVICE, card, file, handle};
  return OK;
}

int cudaIpcCloseMemHandle(char* at) {
  USES_CARD;
  const Allocation opened = allocation_at(at);
  if (opened.opened_file < 0) return INVALID_VALUE;
  munmap(at, opened.bytes);
  lock_range(opened.opened_file, F_UNLCK, opened.handle.offset, opened.bytes);
  close(opened.opened_file);
  return allocations.erase(at), OK;
}

// ---- Kernels. The "cubin" that compiler.py makes is the path of a library. ----

int cuModuleLoadData(Module** module, const char* path) {
  USES_CARD;
  *module = new Module{dlopen(path, RTLD_NOW), card};
  if ((*module)->library) return OK;
  return fprintf(stderr, "CUDA emulator: %s\n", dlerror()), INVALID_IMAGE;
}

// The driver's texts come with a driver. The runtime has its own, for the same numbers.
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR", OK; }
int cuGetErrorString(int, const char** text) { return *text = "the emulator has no text", OK; }

int cuModuleUnload(Module*) { return OK; }

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const void* kernel = dlsym(module->library, (std::string("kernel_") + name).c_str());
  *function = new Function{(const Kernel*)kernel, module->card};
  return kernel ? OK : NOT_FOUND;
}

int cuFuncGetAttribute(int* value, int attribute, Function*) {
  return *value = attribute == 0 ? MOST_THREADS : 0, OK;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   Stream* stream, char** arguments, void**) {
  USES_CARD;
  if (function->card != card || stream_of(stream).card != card) return INVALID_HANDLE;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes) return NOT_SUPPORTED;
  if (!blocks || blocks > 0x7fffffff || !threads || threads > MOST_THREADS) return INVALID_VALUE;
  const Kernel* kernel = function->kernel;
  std::vector<std::vector<char>> values;  // a launch takes its arguments by value
  size_t bytes = 0;
  for (int k = 0; k < kernel->argument_count; k++) {
    values.emplace_back(arguments[k], arguments[k] + kernel->argument_bytes[k]);
    bytes += kernel->argument_bytes[k];
  }
  if (bytes > 4096) return INVALID_VALUE;
  counts.launches++;
  return give(stream, [=]() mutable {
    std::vector<void*> addresses;
    for (auto& value : values) addresses.push_back(value.data());
    run_grid(*kernel, blocks, threads, addresses.data());
  });
}

}  // extern "C"
