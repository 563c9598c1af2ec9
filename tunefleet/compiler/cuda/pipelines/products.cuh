
// Shared memory's layouts, and the multiplication of two tiles in it.
#define TUNEFLEET_INLINE static __device__ __forceinline__

namespace tunefleet {

enum Unit { FMA, MMA, WGMMA };

template <int Bytes> struct alignas(Bytes) Vector { unsigned words[Bytes / 4]; };
template <> struct Vector<2> { unsigned short word; };
template <> struct Vector<1> { unsigned char word; };

TUNEFLEET_INLINE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

TUNEFLEET_INLINE void commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int Pending> TUNEFLEET_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

template <int Pending> TUNEFLEET_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending) : "memory");
}

// Keeps the compiler from reading a sum before the wait for it.
TUNEFLEET_INLINE void pin(float& sum) { asm volatile("" : "+f"(sum) : : "memory"); }
TUNEFLEET_INLINE void pin(int& sum) { asm volatile("" : "+r"(sum) : : "memory"); }

template <int Bytes> TUNEFLEET_INLINE void load(void* to, const void* from, bool is_inside) {
  Vector<Bytes> value = {};
  if (is_inside) value = *(const Vector<Bytes>*)from;
  *(Vector<Bytes>*)to = value;
}

// One operand's tile. `own` counts its rows or its columns.
template <int Item, int Own, int Warps, int Depth, bool AlongDepth, int Bytes, int Strip, int Panel>
struct Tile {
  static constexpr int item = Item, warps = Warps, warp_tile = Own / Warps, depth = Depth;
  static constexpr int bytes = Bytes, panel = Panel, lines = AlongDepth ? Own : Depth;

  TUNEFLEET_INLINE int padded(int own, int k) {
    return (AlongDepth ? own : k) * (Bytes / lines) + Item * (AlongDepth ? k : own);
  }

  TUNEFLEET_INLINE int in_panels(int own, int k) {
    unsigned along = Item * (AlongDepth ? k : own);
    return along / panel * (lines * panel) + (AlongDepth ? own : k) * panel + along % panel;
  }

  // The order that WGMMA reads, in which eight lines never share a bank.
  TUNEFLEET_INLINE int swizzled(int own, int k) {
    unsigned number = AlongDepth ? own : k;
    return in_panels(own, k) ^ number / (128 / panel) % (panel / 16) * 16;
  }

  TUNEFLEET_INLINE unsigned long long descriptor(unsigned sixteenths, int own, int k) {
    constexpr unsigned long long next_panel = AlongDepth ? 1 : lines * panel / 16;
    constexpr unsigned long long next_eight = panel / 2, mode = panel == 128 ? 1 : panel == 64 ? 2 : 3;
    unsigned low = sixteenths + in_panels(own, k) / 16 + (next_panel << 16);
    return low | next_eight << 32 | mode << 62;
  }

  // Four quarters of a fragment. Each lane names one line of one.
  TUNEFLEET_INLINE void load_fragment(unsigned* to, unsigned start, int own, int k) {
    int number = threadIdx.x % 8;
    if constexpr (AlongDepth)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(start + swizzled(own + number, k)));
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(start + swizzled(own, k + number)));
  }

  // A thread's factors at depth `k`, into `to[k % 4]`. Along the depth, it takes four at once.
  template <int Lanes> TUNEFLEET_INLINE void load_factors(
      float (&to)[4][warp_tile / Lanes], const char* start, int warp, int lane, int k) {
    start += padded(warp * warp_tile + lane * Strip, 0);
#pragma unroll
    for (int n = 0; n < warp_tile / Lanes; n += Strip) {
      constexpr int count = AlongDepth ? 4 : Strip;
      if (AlongDepth && k % 4) continue;
      auto loaded = *(const Vector<4 * count>*)(start + padded(n * Lanes, k));
#pragma unroll
      for (int e = 0; e < count; e++)
        (AlongDepth ? to[e][n] : to[k % 4][n + e]) = __uint_as_float(loaded.words[e]);
    }
  }
};

template <bool Second, class A, class B> struct Either { using type = A; };
template <class A, class B> struct Either<true, A, B> { using type = B; };

template <int Kind, class Instruction, class A, class B, int Ahead, bool Overlaps>
struct Product {
  static constexpr int count = A::warp_tile * B::warp_tile / 32, slice = 32 / A::item;
  static constexpr int own_rows = A::warp_tile / (Kind == FMA ? 4 : 8), lanes_a_row = Kind == FMA ? 8 : 4;

  // Which of a thread's rows a sum is in, while tensor cores' sums lie in runs of this length.
  TUNEFLEET_INLINE int row_of(int n, int run) {
    return Kind == FMA ? n / (count / own_rows) : n / (2 * count / own_rows) * 2 + n / run % 2;
  }

  // WGMMA's swizzle goes by the address, so its tiles start at a multiple of the pattern's size.
  TUNEFLEET_INLINE char* aligned(void* tile) {
    return (char*)tile + (Kind == WGMMA ? -address(tile) % 1024 : 0);
  }

  template <int Position> TUNEFLEET_INLINE char* place(void* tile, int own, int k) {
    using T = typename Either<Position, A, B>::type;
    return aligned(tile) + (Kind == FMA ? T::padded(own, k) : T::swizzled(own, k));
  }

  template <int Position, int Bytes> TUNEFLEET_INLINE void fetch(
      void* tile, int own, int k, const void* from, bool is_inside) {
    unsigned to = address(place<Position>(tile, own, k)), read = is_inside ? Bytes : 0;
    if constexpr (Bytes == 16)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(read) : "memory");
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" : : "r"(to), "l"(from), "n"(Bytes), "r"(read) : "memory");
  }

  // `Count` elements that will be neighbours, and now lie `Stride` apart.
  template <int Position, int Count, int Stride> TUNEFLEET_INLINE void put(
      void* tile, int own, int k, const void* from) {
    using Element = Vector<A::item>;
    alignas(16) Element gathered[Count];
#pragma unroll
    for (int n = 0; n < Count; n++) memcpy(gathered + n, (const Element*)from + n * Stride, A::item);
    Vector<Count * A::item> value;
    memcpy(&value, gathered, sizeof value);
    *(decltype(value)*)place<Position>(tile, own, k) = value;
  }

  // Waits for a step's tiles. After it, no thread reads the tiles that the next copies replace.
  TUNEFLEET_INLINE void begin(void* sums, void* of_a, void* of_b) {
    await_copies<Ahead - 1>();
    if constexpr (Kind == WGMMA) asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
    __syncthreads();
    if constexpr (Kind == WGMMA) start_wgmma((typename Instruction::Sum*)sums, of_a, of_b);
  }

  TUNEFLEET_INLINE void multiply(void* sums, void* of_a, void* of_b) {
    if constexpr (Kind == FMA) with_fma((float*)sums, of_a, of_b);
    else if constexpr (Kind == MMA) with_mma((typename Instruction::Sum*)sums, of_a, of_b);
    else await_products<Overlaps>();
  }

  TUNEFLEET_INLINE void finish(void* sums) {
    await_copies<0>();
    arrange(sums);
  }

  TUNEFLEET_INLINE void arrange(void* sums) {
    if constexpr (Kind != FMA) regroup((typename Instruction::Sum*)sums);
  }

  TUNEFLEET_INLINE int warp_down() { return threadIdx.x / 32 % A::warps; }
  TUNEFLEET_INLINE int warp_across() { return threadIdx.x / 32 / A::warps; }

  TUNEFLEET_INLINE void with_fma(float* sums, void* of_a, void* of_b) {
    constexpr int rows = A::warp_tile / 4, columns = B::warp_tile / 8;
    float a[4][rows], b[4][columns];
#pragma unroll
    for (int k = 0; k < A::depth; k++) {
      A::template load_factors<4>(a, aligned(of_a), warp_down(), threadIdx.x / 8 % 4, k);
      B::template load_factors<8>(b, aligned(of_b), warp_across(), threadIdx.x % 8, k);
#pragma unroll
      for (int n = 0; n < count; n++) {
        // Back and forth, so that each instruction shares a register with the one before.
        int i = n / columns, j = i % 2 ? columns - 1 - n % columns : n % columns;
        sums[i * columns + j] += a[k % 4][i] * b[k % 4][j];
      }
    }
  }

  template <class Sum> TUNEFLEET_INLINE void with_mma(Sum* sums, void* of_a, void* of_b) {
    constexpr int rows = A::warp_tile / 16, columns = B::warp_tile / 16;
    unsigned left = address(aligned(of_a)), right = address(aligned(of_b));
    int odd = threadIdx.x / 8 % 2, late = threadIdx.x / 16 % 2;
#pragma unroll
    for (int k = 0; k < A::depth; k += slice) {
      unsigned a[rows][4], b[columns][4];
#pragma unroll
      for (int i = 0; i < rows; i++)
        A::load_fragment(a[i], left, warp_down() * A::warp_tile + 16 * i + 8 * odd, k + slice / 2 * late);
#pragma unroll
      for (int j = 0; j < columns; j++)
        B::load_fragment(b[j], right, warp_across() * B::warp_tile + 16 * j + 8 * late, k + slice / 2 * odd);
#pragma unroll
      for (int n = 0; n < count / 4; n++)
        Instruction::run(sums + 4 * n, a[n / 2 / columns], b[n / 2 % columns] + n % 2 * 2);
    }
  }

  template <class Sum> TUNEFLEET_INLINE void start_wgmma(Sum* sums, void* of_a, void* of_b) {
    unsigned left = address(aligned(of_a)) + A::in_panels(warp_down() / 4 * 4 * A::warp_tile, 0);
    unsigned right = address(aligned(of_b)) + B::in_panels(warp_across() * B::warp_tile, 0);
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
#pragma unroll
    for (int k = 0; k < A::depth; k += slice)
#pragma unroll
      for (int i = 0; i < A::warp_tile / 16; i++)
        Instruction::run(sums + i * B::warp_tile / 2, A::descriptor(left / 16, 64 * i, k), B::descriptor(right / 16, 0, k));
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
  }

  // Tensor cores leave a thread pairs of columns. Neighbours swap some, so that each has fours.
  template <class Sum> TUNEFLEET_INLINE void regroup(Sum* sums) {
    if constexpr (Kind == WGMMA) {
      await_products<0>();
#pragma unroll
      for (int n = 0; n < count; n++) pin(sums[n]);
    }
    bool is_odd = threadIdx.x % 2;
#pragma unroll
    for (Sum* fragment = sums; fragment < sums + count; fragment += 8) {
      Sum grouped[8];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        Sum first = fragment[n], second = fragment[4 + n];
        Sum given = __shfl_xor_sync(~0u, is_odd ? first : second, 1);
        grouped[n / 2 * 4 + n % 2] = is_odd ? given : first;
        grouped[n / 2 * 4 + n % 2 + 2] = is_odd ? second : given;
      }
#pragma unroll
      for (int n = 0; n < 8; n++) fragment[n] = grouped[n];
    }
  }
};

TUNEFLEET_INLINE void await_tiles() {
  await_copies<0>();
  __syncthreads();
}

// A row's scores, and its mix of the values, are in the same lanes of one warp.
template <class Scoring, class Mixing> struct Attention {
  TUNEFLEET_INLINE void score(void* scores, void* queries, void* keys) {
    Scoring::multiply(scores, queries, keys);
    Scoring::arrange(scores);
  }

  // Turns scores into shares of the greatest so far, and rescales what earlier tiles have added.
  TUNEFLEET_INLINE void weigh(void* own_scores, void* own_mixed, void* own_peaks, void* own_totals) {
    float *scores = (float*)own_scores, *mixed = (float*)own_mixed;
    float *peaks = (float*)own_peaks, *totals = (float*)own_totals;
    float greatest[Scoring::own_rows], scales[Scoring::own_rows];
#pragma unroll
    for (int row = 0; row < Scoring::own_rows; row++) greatest[row] = peaks[row];
#pragma unroll
    for (int n = 0; n < Scoring::count; n++)
      greatest[Scoring::row_of(n, 4)] = fmaxf(greatest[Scoring::row_of(n, 4)], scores[n]);
#pragma unroll
    for (int row = 0; row < Scoring::own_rows; row++) {
      float peak = greatest[row];
#pragma unroll
      for (int lanes = 1; lanes < Scoring::lanes_a_row; lanes *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, lanes));
      // While every key has been masked, there is nothing to subtract.
      greatest[row] = peak == -INFINITY ? 0 : peak;
      scales[row] = expf(peaks[row] - greatest[row]);
      totals[row] *= scales[row];
      peaks[row] = peak;
    }
#pragma unroll
    for (int n = 0; n < Scoring::count; n++)
      totals[Scoring::row_of(n, 4)] += scores[n] = expf(scores[n] - greatest[Scoring::row_of(n, 4)]);
#pragma unroll
    for (int n = 0; n < Mixing::count; n++) mixed[n] *= scales[Mixing::row_of(n, 2)];
  }

  TUNEFLEET_INLINE void mix(void* mixed, void* shares, void* values) {
    __syncwarp();
    Mixing::multiply(mixed, shares, values);
  }

  TUNEFLEET_INLINE void finish(void* mixed, void* own_totals) {
    float* totals = (float*)own_totals;
#pragma unroll
    for (int row = 0; row < Mixing::own_rows; row++) {
#pragma unroll
      for (int lanes = 1; lanes < Mixing::lanes_a_row; lanes *= 2)
        totals[row] += __shfl_xor_sync(~0u, totals[row], lanes);
      totals[row] = 1 / totals[row];
    }
#pragma unroll
    for (int n = 0; n < Mixing::count; n++) ((float*)mixed)[n] *= totals[Mixing::row_of(n, 2)];
    Mixing::finish(mixed);
  }
};

}  // namespace tunefleet
