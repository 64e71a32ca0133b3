// A test double of libcuda.so.1 with two GPUs, which runs kernels on the CPU.
//
// It also stands in front of the real NVRTC, to learn the source of each cubin. Streams are as lazy
// as CUDA allows, so work that is not ordered properly gives a wrong result. Settings:
//   DOUBLE_FAIL=FUNCTION:CODE[:N]  that function fails, always or only on its Nth call
//   DOUBLE_SM, DOUBLE_MEMORY, DOUBLE_DRIVER  the architecture, bytes of memory and CUDA version
//   DOUBLE_LAUNCH=1  a launch waits for its kernel, as under a profiler
//   DOUBLE_LAUNCH=2  a launch and a pointer's query do nothing, so that the host's cost can be timed
//   DOUBLE_TRACE=FILE  gets each launch's kernel and arguments, or the word graph
//   DOUBLE_HOST_MEMORY=1  the host's memory counts as the GPU's, and work is done at once
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "blocks.h"

namespace {

enum { kOk, kInvalidValue, kOutOfMemory, kInvalidDevice = 101, kInvalidImage = 200,
       kInvalidContext, kInvalidHandle = 400, kNotFound = 500, kIllegalAddress = 700,
       kLaunchFailed = 719, kNotReady = 600, kCaptureUnsupported = 900, kCaptureInvalidated };
using Address = std::uint64_t;

long setting(const char* name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}

long launch_mode() {
  static const long mode = setting("DOUBLE_LAUNCH", 0);
  return mode;
}

// Work that was captured, and the memory of its allocation nodes.
struct Graph {
  std::vector<std::function<void()>> nodes;
  std::vector<std::vector<char>> memory;
  bool is_spoilt = false;
  bool holds(Address address, size_t bytes) const {
    return std::ranges::any_of(memory, [=](auto& block) {
      return Address(block.data()) <= address && address + bytes <= Address(block.data()) + block.size();
    });
  }
};
struct Stream {
  Graph* capture = nullptr;
  std::deque<std::function<void()>> queue;
  size_t queued = 0, done = 0;
  void add(std::function<void()> work) {
    if (capture) capture->nodes.push_back(std::move(work));
    else queue.push_back(std::move(work)), queued++;
    if (setting("DOUBLE_HOST_MEMORY", 0)) run_to(queued);
  }
  void run_to(size_t position) {
    while (done < position) {
      auto work = std::move(queue.front());
      queue.pop_front(), done++;
      work();
    }
  }
};
struct Event {
  Stream* stream = nullptr;
  size_t position = 0;
  std::shared_ptr<double> milliseconds = std::make_shared<double>();
};
struct Module { void* library; int* context; };
struct Function { void *code, *library; int* context; unsigned allowed_shared = 48 << 10; };
struct KernelNode {
  Function* function;
  unsigned blocks, grid_y, grid_z, threads, block_y, block_z, shared;
  void **parameters, **extra;
};
struct Allocation { size_t bytes; int device; };

// Never destroyed: Python frees GPU memory late in its exit.
struct State {
  std::recursive_mutex lock;
  std::map<Address, Allocation> allocations;
  std::map<void*, Stream> streams;
  std::map<std::string, int> calls;
  std::map<void*, std::string> program_sources;
  size_t allocated = 0;
  int lost = kOk;  // as on a GPU, a fault in a kernel fails every later call
}& state = *new State;
int primary_contexts[2];
thread_local int* context_stack[16];
thread_local int context_depth;

int* current_context() { return context_stack[context_depth - 1]; }

int injected(const std::string& function) {
  char name[64];
  int code, only = 0, call = ++state.calls[function];
  const char* fault = getenv("DOUBLE_FAIL");
  if (!fault || sscanf(fault, "%63[^:]:%d:%d", name, &code, &only) < 2) return kOk;
  return function == name && (!only || only == call) ? code : kOk;
}

#define ENTER std::lock_guard guard(state.lock); if (int code = injected(__func__)) return code
#define IN_CONTEXT ENTER; if (!context_depth) return kInvalidContext; if (state.lost) return state.lost
#define IN_STREAM(handle) IN_CONTEXT; Stream* stream = find(handle); if (!stream) return kInvalidHandle

Stream* find(void* handle) {
  if (Address(handle) <= 1) return &state.streams[nullptr];
  return state.streams.count(handle) ? &state.streams[handle] : nullptr;
}

// As in CUDA's global mode, a call that is unsafe during a capture fails, and spoils it.
bool spoils_a_capture() {
  bool found = false;
  for (auto& [handle, stream] : state.streams)
    if (stream.capture) found = stream.capture->is_spoilt = true;
  return found;
}
#define OUTSIDE_CAPTURE if (spoils_a_capture()) return kCaptureUnsupported

int finish(Stream* stream) { return stream->run_to(stream->queued), state.lost; }

int finish_all() {
  for (auto& [handle, stream] : state.streams) finish(&stream);
  return state.lost;
}

const Allocation* holding(Address address, size_t bytes) {
  static const Allocation of_host{};
  if (setting("DOUBLE_HOST_MEMORY", 0)) return &of_host;
  for (auto& [handle, stream] : state.streams)
    if (stream.capture && stream.capture->holds(address, bytes)) return &of_host;
  auto after = state.allocations.upper_bound(address);
  if (after == state.allocations.begin()) return nullptr;
  auto& [start, allocation] = *std::prev(after);
  return address + bytes <= start + allocation.bytes ? &allocation : nullptr;
}

void trace(const char* name, std::span<const Address> arguments) {
  if (!getenv("DOUBLE_TRACE")) return;
  std::ofstream file(getenv("DOUBLE_TRACE"), std::ios::app);
  file << name;
  for (Address argument : arguments) file << ' ' << argument;
  file << '\n';
}

sigjmp_buf recovery;
void launch(void* kernel, Grid grid, const Arguments& arguments) {
  if (state.lost) return;
  struct sigaction ours = {}, theirs;
  ours.sa_handler = [](int) { siglongjmp(recovery, 1); };
  sigaction(SIGSEGV, &ours, &theirs);
  if (sigsetjmp(recovery, 1)) state.lost = kIllegalAddress;
  else if (!run_grid(kernel, grid, arguments)) state.lost = kLaunchFailed;
  sigaction(SIGSEGV, &theirs, nullptr);
}

// Checks a launch, and gives its work.
int prepare(const KernelNode& node, std::function<void()>& work) {
  const Grid grid{node.blocks * node.grid_y * node.grid_z, node.threads * node.block_y * node.block_z,
                  node.shared, node.grid_y, node.grid_z, node.block_y, node.block_z};
  const size_t bytes = node.extra ? *(size_t*)node.extra[3] : 0;
  if (node.function->context != current_context()) return kInvalidHandle;
  if (!grid.blocks || !grid.threads || grid.threads > kMostThreads || bytes > sizeof(Arguments) ||
      node.shared > node.function->allowed_shared || !node.extra == !node.parameters)
    return kInvalidValue;
  Arguments arguments{};
  void* code = node.function->code;
  if (Dl_info symbol; node.extra) {
    memcpy(arguments.data(), node.extra[1], bytes);
    if (dladdr(code, &symbol)) trace(symbol.dli_sname, {arguments.data(), bytes / sizeof(Address)});
  } else {  // a user's kernel
    reinterpret_cast<void (*)(void*, void**)>(dlsym(node.function->library, "any_pack"))(arguments.data(), node.parameters);
    code = dlsym(node.function->library, "any_call");
  }
  return work = [=] { launch(code, grid, arguments); }, kOk;
}

void* compile(const std::string& source) {
  const std::string stem = FOLDER "/kernel" + std::to_string(std::hash<std::string>()(source));
  const std::string own = stem + "-" + std::to_string(getpid());
  if (!std::filesystem::exists(stem + ".so")) {
    std::ofstream(own + ".cpp") << source;
    if (system((COMPILER " '" + own + ".cpp' -o '" + own + ".so' '" FOLDER "/libcuda.so.1'").c_str())) return nullptr;
    std::filesystem::rename(own + ".so", stem + ".so");
  }
  return dlopen((stem + ".so").c_str(), RTLD_NOW);
}

// On disk, since one process may load a cubin that another has compiled.
void keep_source(const std::string& cubin, const std::string& source) {
  const std::string path = FOLDER "/" + std::to_string(std::hash<std::string>()(cubin)) + ".cubin";
  const std::string own = path + "-" + std::to_string(getpid());
  std::ofstream(own) << source;
  std::filesystem::rename(own, path + ".source");
  std::ofstream(own, std::ios::binary) << cubin;
  std::filesystem::rename(own, path);
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

template <class... A> int real_nvrtc(const char* function, A... arguments) {
  static void* library = dlopen(NVRTC, RTLD_NOW);
  return reinterpret_cast<int (*)(A...)>(dlsym(library, function))(arguments...);
}

}  // namespace

extern "C" {

int nvrtcCreateProgram(void** program, const char* source, const char* name, int n, void* a, void* b) {
  const int status = real_nvrtc(__func__, program, source, name, n, a, b);
  std::lock_guard guard(state.lock);
  return state.program_sources[*program] = source, status;
}
// The first name that is asked for is that of a user's kernel.
int nvrtcAddNameExpression(void* program, const char* name) {
  std::lock_guard guard(state.lock);
  std::string& source = state.program_sources[program];
  if (source.find("ANY_KERNEL") == source.npos) source += std::string("\nANY_KERNEL(") + name + ")\n";
  return real_nvrtc(__func__, program, name);
}
int nvrtcGetCUBIN(void* program, char* cubin) {
  size_t size;
  const int status = real_nvrtc("nvrtcGetCUBINSize", program, &size) | real_nvrtc(__func__, program, cubin);
  std::lock_guard guard(state.lock);
  return keep_source(std::string(cubin, size), state.program_sources[program]), status;
}

int cuInit(unsigned) { ENTER; return kOk; }
int cuDriverGetVersion(int* version) { return *version = setting("DOUBLE_DRIVER", 13000), kOk; }
int cuGetErrorString(int code, const char** text) {
  static const std::map<int, const char*> texts = {
      {2, "out of memory"}, {100, "no CUDA-capable device is detected"},
      {700, "an illegal memory access was encountered"}, {701, "too many resources requested for launch"}};
  return *text = texts.count(code) ? texts.at(code) : "an error of the test double", kOk;
}

int cuDeviceGetCount(int* count) { ENTER; return *count = 2, kOk; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < 2 ? kOk : kInvalidDevice; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Emulated Test Double"), kOk; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, 0x11 * device, 16), kOk; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = setting("DOUBLE_MEMORY", 1 << 30), kOk; }
int cuDeviceComputeCapability(int* major, int* minor, int) {
  return *major = setting("DOUBLE_SM", 86) / 10, *minor = setting("DOUBLE_SM", 86) % 10, kOk;
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  static const std::map<int, int> values = {{1, 1024}, {8, 49152}, {12, 65536}, {16, 2}, {38, 1 << 16},
                                            {39, 1536}, {81, 102400}, {82, 65536}, {106, 16}};
  return values.count(attribute) ? (*value = values.at(attribute), kOk) : kInvalidValue;
}

// There is no cuCtxCreate: only the primary context can be had.
int cuDevicePrimaryCtxRetain(int** context, int device) { ENTER; return *context = &primary_contexts[device], kOk; }
int cuDevicePrimaryCtxRelease_v2(int) { return kOk; }
int cuCtxPushCurrent_v2(int* context) { return context_stack[context_depth++] = context, kOk; }
int cuCtxPopCurrent_v2(int** context) { return context_depth ? (*context = context_stack[--context_depth], kOk) : kInvalidContext; }
int cuCtxGetCurrent(int** context) { return *context = context_depth ? context_stack[context_depth - 1] : nullptr, kOk; }
int cuCtxSynchronize() { IN_CONTEXT; OUTSIDE_CAPTURE; return finish_all(); }

int cuMemAlloc_v2(Address* address, size_t bytes) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  if (!bytes) return kInvalidValue;
  if (state.allocated + bytes > size_t(setting("DOUBLE_MEMORY", 1 << 30))) return kOutOfMemory;
  *address = Address(memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes));
  state.allocations[*address] = {bytes, int(current_context() - primary_contexts)};
  return state.allocated += bytes, kOk;
}
int cuMemFree_v2(Address address) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  if (!state.allocations.count(address)) return kInvalidValue;
  finish_all();
  state.allocated -= state.allocations[address].bytes;
  return state.allocations.erase(address), free((void*)address), kOk;
}
// These two only as a graph's nodes.
int cuMemAllocAsync(Address* address, size_t bytes, void* handle) {
  IN_STREAM(handle);
  if (!stream->capture) return kInvalidValue;
  auto& memory = stream->capture->memory.emplace_back(bytes);
  return *address = Address(memory.data()), stream->add([=, at = memory.data()] { memset(at, 0xff, bytes); }), kOk;
}
int cuMemFreeAsync(Address, void* handle) { IN_STREAM(handle); return stream->capture ? kOk : kInvalidValue; }
int cuMemGetInfo_v2(size_t* available, size_t* total) {
  IN_CONTEXT;
  return cuDeviceTotalMem_v2(total, 0), *available = *total - state.allocated, kOk;
}
int cuPointerGetAttribute(int* ordinal, int attribute, Address address) {
  if (launch_mode() == 2) return *ordinal = 0, kOk;
  ENTER;
  const Allocation* allocation = holding(address, 1);
  return attribute == 9 && allocation ? (*ordinal = allocation->device, kOk) : kInvalidValue;
}

int cuMemcpyHtoDAsync_v2(Address to, const char* from, size_t bytes, void* handle) {
  IN_STREAM(handle);
  if (!holding(to, bytes)) return kInvalidValue;
  return stream->add([=, staged = std::string(from, bytes)] { staged.copy((char*)to, bytes); }), kOk;
}
int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, void* handle) {
  IN_STREAM(handle);
  if (!holding(from, bytes)) return kInvalidValue;
  return stream->add([=] { memcpy(to, (void*)from, bytes); }), kOk;
}
int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, void* handle) {
  ENTER;
  return holding(to, bytes) ? cuMemcpyDtoHAsync_v2((void*)to, from, bytes, handle) : kInvalidValue;
}
int cuMemcpyHtoD_v2(Address to, const char* from, size_t bytes) { return cuMemcpyHtoDAsync_v2(to, from, bytes, nullptr); }
int cuMemcpyDtoH_v2(void* to, Address from, size_t bytes) {
  ENTER;
  return cuMemcpyDtoHAsync_v2(to, from, bytes, nullptr) ?: finish(find(nullptr));
}
int cuMemsetD32_v2(Address to, unsigned value, size_t count) {
  IN_STREAM(nullptr);
  if (!holding(to, 4 * count)) return kInvalidValue;
  return stream->add([=] { std::fill_n((unsigned*)to, count, value); }), kOk;
}

int cuStreamCreate(void** handle, unsigned) { IN_CONTEXT; return state.streams[*handle = new char], kOk; }
int cuStreamDestroy_v2(void* handle) { IN_STREAM(handle); return finish(stream); }
int cuStreamSynchronize(void* handle) {
  IN_STREAM(handle);
  return stream->capture ? (stream->capture->is_spoilt = true, kCaptureUnsupported) : finish(stream);
}
int cuStreamIsCapturing(void* handle, int* status) { IN_STREAM(handle); return *status = !!stream->capture, kOk; }
int cuStreamBeginCapture_v2(void* handle, int) { IN_STREAM(handle); return stream->capture = new Graph, kOk; }
int cuStreamEndCapture(void* handle, Graph** graph) {
  IN_STREAM(handle);
  return (*graph = std::exchange(stream->capture, nullptr))->is_spoilt ? kCaptureInvalidated : kOk;
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { return *executable = graph, kOk; }
int cuGraphLaunch(Graph* graph, void* handle) {
  IN_STREAM(handle);
  trace("graph", {});
  for (auto& node : graph->nodes) stream->add(node);
  return kOk;
}
int cuGraphCreate(Graph** graph, unsigned) { IN_CONTEXT; return *graph = new Graph, kOk; }
// A node is known by its number. Each must follow the last, or they could run in any order.
int cuGraphAddKernelNode_v2(size_t* number, Graph* graph, const size_t* after, size_t count, const KernelNode* node) {
  IN_CONTEXT;
  if ((count ? *after : 0) != graph->nodes.size()) return kInvalidValue;
  return *number = graph->nodes.size() + 1, prepare(*node, graph->nodes.emplace_back());
}
int cuGraphDestroy(Graph*) { IN_CONTEXT; return kOk; }
int cuGraphExecDestroy(Graph*) { IN_CONTEXT; return kOk; }
int cuStreamWaitEvent(void* handle, Event* event, unsigned) {
  IN_STREAM(handle);
  return stream->add([recorded = *event] { recorded.stream->run_to(recorded.position); }), kOk;
}

int cuEventCreate(Event** event, unsigned) { IN_CONTEXT; return *event = new Event, kOk; }
int cuEventDestroy_v2(Event* event) { return delete event, kOk; }
int cuEventRecord(Event* event, void* handle) {
  IN_STREAM(handle);
  stream->add([time = event->milliseconds] {
    *time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
  });
  return event->stream = stream, event->position = stream->queued, kOk;
}
int cuEventQuery(Event* event) { IN_CONTEXT; return event->stream->done < event->position ? kNotReady : kOk; }
int cuEventSynchronize(Event* event) { IN_CONTEXT; return event->stream->run_to(event->position), state.lost; }
int cuEventElapsedTime(float* elapsed, Event* start, Event* stop) {
  IN_CONTEXT;
  return *elapsed = *stop->milliseconds - *start->milliseconds, stop->stream->done < stop->position ? kNotReady : kOk;
}
int cuEventElapsedTime_v2(float* elapsed, Event* start, Event* stop) { return cuEventElapsedTime(elapsed, start, stop); }

int cuModuleLoadData(Module** module, const char* image) {
  IN_CONTEXT;
  for (auto& entry : std::filesystem::directory_iterator(FOLDER)) {
    if (entry.path().extension() != ".cubin") continue;
    const std::string cubin = read_file(entry.path());
    if (std::equal(cubin.begin(), cubin.end(), image, [](char a, char b) { return a == b; })) {
      *module = new Module{compile(read_file(entry.path().string() + ".source")), current_context()};
      return (*module)->library ? kOk : kInvalidImage;
    }
  }
  return kInvalidImage;
}
int cuModuleUnload(void*) { IN_CONTEXT; return finish_all(); }
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  IN_CONTEXT;
  return (*function = new Function{dlsym(module->library, name), module->library, module->context})->code ? kOk : kNotFound;
}
int cuFuncSetAttribute(Function* function, int attribute, int bytes) {
  IN_CONTEXT;
  return attribute == 8 && bytes <= 99 << 10 ? (function->allowed_shared = bytes, kOk) : kInvalidValue;
}
int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void* handle, void** parameters, void** extra) {
  if (launch_mode() == 2) return kOk;
  IN_STREAM(handle);
  std::function<void()> work;
  if (int code = prepare({function, blocks, grid_y, grid_z, threads, block_y, block_z, shared, parameters, extra}, work))
    return code;
  stream->add(work);
  return launch_mode() ? finish(stream) : kOk;
}

}  // extern "C"
