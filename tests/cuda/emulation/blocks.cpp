// A block's threads, as fibers that yield at barriers; under ThreadSanitizer, as real threads.
#include "blocks.h"

#include <ucontext.h>

#include <barrier>
#include <memory>
#include <thread>
#include <tuple>
#include <vector>

#include "cuda_on_cpu.h"
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace {

thread_local unsigned this_thread, this_block;
float exchanged[kMostThreads];
const Arguments* running_arguments;

void call(void* kernel, const Arguments& arguments) {
  std::apply([=](auto... a) { reinterpret_cast<void (*)(decltype(a)...)>(kernel)(a...); }, arguments);
}

#ifdef __SANITIZE_THREAD__

using Barrier = std::barrier<>;
void wait_at(Barrier& barrier) { barrier.arrive_and_wait(); }

#else

struct Barrier {
  explicit Barrier(unsigned size) : size(size) {}
  unsigned size, arrived = 0, round = 0;
};

constexpr size_t kStack = 256 << 10;
struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  bool is_done;
} fibers[kMostThreads];
ucontext_t scheduler;
bool has_progressed;
void* running_kernel;

// AddressSanitizer must be told which stack it is on.
const void* scheduler_stack;
size_t scheduler_stack_size;
void leaving([[maybe_unused]] const void* stack, [[maybe_unused]] size_t size) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, stack, size);
#endif
}
void arrived([[maybe_unused]] bool from_scheduler) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, from_scheduler ? &scheduler_stack : nullptr,
                                  from_scheduler ? &scheduler_stack_size : nullptr);
#endif
}

// Not swapcontext, whose AddressSanitizer wrapper clears the shadow of a whole stack each time.
void transfer(ucontext_t* from, ucontext_t* to) {
  volatile bool is_back = false;
  getcontext(from);
  if (!is_back) {
    is_back = true;
    setcontext(to);
  }
}

void yield() {
  leaving(scheduler_stack, scheduler_stack_size);
  transfer(&fibers[this_thread].context, &scheduler);
  arrived(true);
}

void wait_at(Barrier& barrier) {
  const unsigned round = barrier.round;
  has_progressed = true;
  if (++barrier.arrived == barrier.size) barrier.arrived = 0, barrier.round++;
  while (barrier.round == round) yield();
}

void fiber_main() {
  arrived(true);
  for (;;) {  // once for each block
    call(running_kernel, *running_arguments);
    fibers[this_thread].is_done = has_progressed = true;
    yield();
  }
}

#endif

std::unique_ptr<Barrier> block_barrier, warp_barriers[kMostThreads / kWarp];
std::vector<char> shared_memory;
Grid running_grid;

Index place(unsigned number, Index extents) {
  return {number % extents.x, number / extents.x % extents.y, number / extents.x / extents.y};
}

void prepare(Grid grid, const Arguments& arguments) {
  running_grid = grid, running_arguments = &arguments;
  shared_memory = std::vector<char>(grid.shared_bytes, -1);
  block_barrier = std::make_unique<Barrier>(grid.threads);
  // Always a whole warp: a full-mask shuffle in a partial one is a fault, and so it hangs here.
  for (auto& barrier : warp_barriers) barrier = std::make_unique<Barrier>(kWarp);
}

}  // namespace

Index block_extents() { auto& g = running_grid; return {g.threads / g.block_y / g.block_z, g.block_y, g.block_z}; }
Index grid_extents() { auto& g = running_grid; return {g.blocks / g.grid_y / g.grid_z, g.grid_y, g.grid_z}; }
Index thread_index() { return place(this_thread, block_extents()); }
Index block_index() { return place(this_block, grid_extents()); }
const unsigned long* running_words() { return running_arguments->data(); }
void __syncthreads() { wait_at(*block_barrier); }
void sync_warp() { wait_at(*warp_barriers[this_thread / kWarp]); }
char* dynamic_shared() { return shared_memory.data(); }

long long clock64() {
  static long long cycles;
  return cycles += 1 << 28;
}

float __shfl_down_sync(unsigned, float value, unsigned distance) {
  exchanged[this_thread] = value;
  sync_warp();
  if (this_thread % kWarp + distance < kWarp) value = exchanged[this_thread + distance];
  sync_warp();
  return value;
}

#ifdef __SANITIZE_THREAD__

bool run_grid(void* kernel, Grid grid, const Arguments& arguments) {
  const unsigned blocks = grid.blocks, threads = grid.threads;
  prepare(grid, arguments);
  Barrier between_blocks(threads);
  std::vector<std::jthread> pool;
  for (unsigned thread = 0; thread < threads; thread++) {
    pool.emplace_back([&, thread] {
      this_thread = thread;
      for (this_block = 0; this_block < blocks; this_block++) {
        call(kernel, arguments);
        between_blocks.arrive_and_wait();
      }
    });
  }
  return true;
}

#else

bool run_grid(void* kernel, Grid grid, const Arguments& arguments) {
  const unsigned blocks = grid.blocks, threads = grid.threads;
  prepare(grid, arguments);
  running_kernel = kernel;
  for (unsigned thread = 0; thread < threads; thread++) {
    Fiber& fiber = fibers[thread];
    if (!fiber.stack) fiber.stack.reset(new char[kStack]);
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStack};
    makecontext(&fiber.context, fiber_main, 0);
  }
  for (this_block = 0; this_block < blocks; this_block++) {
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].is_done = false;
    for (bool is_finished = false; !is_finished;) {
      is_finished = true, has_progressed = false;
      for (this_thread = 0; this_thread < threads; this_thread++) {
        Fiber& fiber = fibers[this_thread];
        if (fiber.is_done) continue;
        leaving(fiber.stack.get(), kStack);
        transfer(&scheduler, &fiber.context);
        arrived(false);
        is_finished &= fiber.is_done;
      }
      if (!has_progressed) return false;
    }
  }
  return true;
}

#endif
