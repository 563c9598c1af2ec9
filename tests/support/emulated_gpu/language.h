// As much of CUDA C++ as TVM's kernels use, for g++.
#pragma once
#include <math.h>
#include <string.h>

#include <utility>

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
typedef unsigned uint;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef _Float16 half;

template <class To, class From> To with_bits(From value) {
  To result;
  return memcpy(&result, &value, sizeof result), result;
}
#define __uint_as_float with_bits<float>

struct nv_bfloat16 {
  ushort bits;
  nv_bfloat16() = default;
  nv_bfloat16(float value) {
    uint word = with_bits<uint>(value);
    bits = isnan(value) ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return with_bits<float>(uint(bits) << 16); }
};

#define VECTORS(name, type)                                                               \
  struct alignas(2 * sizeof(type)) name##2 { type x, y; };                                \
  struct alignas(sizeof(type) < 8 ? 4 * sizeof(type) : 16) name##4 { type x, y, z, w; };  \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; }                        \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(half, half) VECTORS(nv_bfloat16, nv_bfloat16)
VECTORS(int, int) VECTORS(uint, uint) VECTORS(char, signed char) VECTORS(uchar, uchar)
VECTORS(short, short) VECTORS(ushort, ushort) VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)

template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
inline half __float2half_rn(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline uint __pack_half2(half x, half y) { return with_bits<uint>(half2{x, y}); }
inline uint __pack_nv_bfloat162(nv_bfloat16 x, nv_bfloat16 y) { return with_bits<uint>(nv_bfloat162{x, y}); }
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_INF double(INFINITY)
#define CUDART_NAN double(NAN)
#define __expf expf
#define __logf logf
#define __powf powf

inline void __syncthreads() { emulated_wait(Wait::block); }
inline void __syncwarp() { emulated_wait(Wait::warp); }
inline uint __activemask() { return ~0u; }

template <class T> T exchange(T value, unsigned source) {
  memcpy(&emulated_exchange[emulated_lane], &value, sizeof value);
  emulated_wait(Wait::warp);
  memcpy(&value, &emulated_exchange[source], sizeof value);
  emulated_wait(Wait::warp);
  return value;
}
template <class T> T __shfl_down_sync(uint, T value, unsigned delta, unsigned width) {
  return exchange(value, emulated_lane + (emulated_lane % width + delta < width ? delta : 0));
}
template <class T> T __shfl_sync(uint, T value, unsigned lane, unsigned width) {
  return exchange(value, emulated_lane / width * width + lane % width);
}

template <class T> T __shfl_xor_sync(uint, T value, unsigned mask) {
  return exchange(value, emulated_lane ^ mask);
}
inline uint __cvta_generic_to_shared(const void* at) { return (const uchar*)at - emulated_dynamic_shared; }

// A warp's first lane holds the whole of each fragment.
namespace nvcuda::wmma {
struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum { mem_row_major };
template <class Use, int M, int N, int K, class T, class Layout = row_major>
struct fragment { T at[16][16]; };

template <class T, class Move> void move_tile(T* memory, unsigned stride, Move move) {
  if ((uintptr_t)memory % 32 || stride * sizeof(T) % 16) __builtin_trap();
  emulated_wait(Wait::warp);
  for (int n = 0; n < 256 && !emulated_lane; n++) move(n / 16, n % 16, memory[n / 16 * stride + n % 16]);
  emulated_wait(Wait::warp);
}
template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& to, const T* from, unsigned stride) {
  constexpr bool by_rows = std::is_same_v<Layout, row_major>;
  move_tile(from, stride, [&](int i, int j, T x) { (by_rows ? to.at[i][j] : to.at[j][i]) = x; });
}
template <class T, class F> void store_matrix_sync(T* to, const F& from, unsigned stride, int) {
  move_tile(to, stride, [&](int i, int j, T& x) { x = from.at[i][j]; });
}
template <class F> void fill_fragment(F& to, float value) {
  for (int n = 0; n < 256; n++) to.at[n / 16][n % 16] = value;
}
template <class C, class A, class B> void mma_sync(C& to, const A& a, const B& b, const C& c) {
  for (int n = 0; n < 256 && !emulated_lane; n++) {
    float sum = c.at[n / 16][n % 16];
    for (int k = 0; k < 16; k++) sum += (float)a.at[n / 16][k] * (float)b.at[k][n % 16];
    to.at[n / 16][n % 16] = sum;
  }
}
}  // namespace nvcuda::wmma

template <class... P, size_t... N> void unpack(void (*kernel)(P...), void** given, std::index_sequence<N...>) {
  kernel(*(P*)given[N]...);
}
template <class... P> void call(void (*kernel)(P...), void** given) {
  unpack(kernel, given, std::index_sequence_for<P...>());
}

template <class... P> unsigned count_of(void (*)(P...)) { return sizeof...(P); }

#define SHARED __attribute__((section("shared")))
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));
#define EXPORT(name, bytes) \
  Kernel emulated_##name = {[](void** given) { call(name, given); }, __start_shared, __stop_shared, \
                            bytes, count_of(name)};
