// Lets g++ compile generated CUDA C, and plain kernels of users, unchanged.
// blocks.cpp supplies the threads.
#pragma once

struct Index { unsigned x, y = 1, z = 1; };
Index thread_index(), block_index(), block_extents(), grid_extents();
#define threadIdx thread_index()
#define blockIdx block_index()
#define blockDim block_extents()
#define gridDim grid_extents()

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

// As strictly aligned as on a GPU, so that the undefined-behaviour sanitizer checks every access.
struct __attribute__((aligned(8), may_alias)) float2 { float x, y; };
struct __attribute__((aligned(16), may_alias)) float4 { float x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

void __syncthreads();
float __shfl_down_sync(unsigned mask, float value, unsigned distance);
long long clock64();

extern "C" float fmaf(float, float, float), fabsf(float), expf(float), erfcf(float);
extern "C" float log2f(float), sqrtf(float), rintf(float);
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline unsigned __shfl_down_sync(unsigned mask, unsigned value, unsigned distance) {
  return __float_as_uint(__shfl_down_sync(mask, __uint_as_float(value), distance));
}
inline int __shfl_down_sync(unsigned mask, int value, unsigned distance) {
  return __shfl_down_sync(mask, (unsigned)value, distance);
}
inline long long __shfl_down_sync(unsigned mask, long long value, unsigned distance) {
  unsigned long long high = __shfl_down_sync(mask, (unsigned)(value >> 32), distance);
  return high << 32 | __shfl_down_sync(mask, (unsigned)value, distance);
}

// What follows stands for the helpers that hold PTX; see ptx.cpp.
float widen_float16(unsigned short half);
unsigned short narrow_to_float16(float wide);
char* dynamic_shared();

// The undefined-behaviour sanitizer checks the address that a reference is bound to.
template <int size> const void* aligned(const void* address) {
  struct __align__(size) Bytes { char bytes[size]; };
  const Bytes& bytes = *static_cast<const Bytes*>(address);
  return &bytes;
}

void start_copy(void* to, const void* from, int size), commit_copies(), finish_copies(unsigned pending);
template <int size> void copy_async(void* to, const void* from, bool is_inside) {
  aligned<size>(to), aligned<size>(from);
  start_copy(to, is_inside ? from : nullptr, size);
}
template <int pending> void await_copies() { finish_copies(pending); }

void load_matrix_words(unsigned* words, int count, const void* row);
template <int count> void load_matrices(unsigned (&words)[count], const void* row) {
  load_matrix_words(words, count, aligned<16>(row));
}

enum MatrixFormat { kFloat16, kBfloat16, kTf32 };
void multiply_matrices(MatrixFormat format, float4& d, const unsigned (&a)[4], const unsigned (&b)[2]);
template <MatrixFormat format>
void multiply_words(float4& d, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  multiply_matrices(format, d, {a0, a1, a2, a3}, {b0, b1});
}
inline constexpr auto multiply_float16_matrices = multiply_words<kFloat16>;
inline constexpr auto multiply_bfloat16_matrices = multiply_words<kBfloat16>;
inline constexpr auto multiply_float32_matrices = multiply_words<kTf32>;

// A user's kernel has parameters of any types, so the double calls it through these, with one
// argument in each word.
const unsigned long* running_words();
template <class Kernel> struct AnyKernel;
template <class... P> struct AnyKernel<void(P...)> {
  static void pack(unsigned long* words, void** parameters) {
    (__builtin_memcpy(words++, *parameters++, sizeof(P)), ...);
  }
  template <class T> static T take(const unsigned long* word) {
    T value;
    return __builtin_memcpy(&value, word, sizeof(T)), value;
  }
  AnyKernel(void (*kernel)(P...), P... arguments) { kernel(arguments...); }
  static void call(void (*kernel)(P...)) {
    const unsigned long* words = running_words();
    AnyKernel{kernel, take<P>(words++)...};  // braces take their arguments in order
  }
};
#define ANY_KERNEL(...)                                                              \
  template <class T> AnyKernel<T> any_kernel(T*);                                    \
  using TheKernel = decltype(any_kernel(&__VA_ARGS__));                              \
  extern "C" void any_call() { TheKernel::call(&__VA_ARGS__); }                      \
  extern "C" void any_pack(unsigned long* words, void** parameters) { TheKernel::pack(words, parameters); }
