#pragma once
#include <array>
#include <cstdint>

// Every argument of a generated kernel is a pointer or a long long: eight bytes in a register or
// on the stack. So one signature calls them all, and those with fewer ignore the rest.
using Arguments = std::array<std::uint64_t, 64>;

constexpr unsigned kWarp = 32, kMostThreads = 1024;

// `blocks` and `threads` count all of them, of which the last two axes hold these.
struct Grid { unsigned blocks, threads, shared_bytes, grid_y = 1, grid_z = 1, block_y = 1, block_z = 1; };

// Runs the blocks one after another. False if some of a block's threads never reach a barrier.
bool run_grid(void* kernel, Grid grid, const Arguments& arguments);

void sync_warp();
