// The PTX instructions that tunefleet writes, read from their text.
//
// What is asynchronous on a GPU happens as late as it may, and a copy spoils its destination as
// early as it may, so that a missing wait gives wrong values.
#pragma once
#include <cstdio>
#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace ptx {

struct Operand {
  uint64_t value;
  template <class T> T& as() const { return *(T*)value; }
};
template <class T> Operand ref(T& place) { return {(uint64_t)&place}; }
template <class T> Operand val(T value) { return {(uint64_t)value}; }
using Operands = std::vector<Operand>;
using Instruction = std::function<void(const Operands&)>;

struct Queue {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void await(size_t pending) {
    for (; groups.size() - 1 > pending; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};
static Queue copies[1024], products[1024];
static const Operands* of_lane[32];

inline unsigned char* shared_at(uint64_t offset, unsigned alignment) {
  if (offset % alignment) __builtin_trap();
  return emulated_dynamic_shared + offset;
}

template <class Work> void as_a_warp(const Operands& own, Work work) {
  of_lane[emulated_lane] = &own;
  emulated_wait(Wait::warp);
  work();
  emulated_wait(Wait::warp);
}

struct Type {
  std::string name;
  int size() const { return name[1] == '8' ? 1 : 2; }
  float read(const void* at) const {
    if (name == "f16") return *(const half*)at;
    if (name == "bf16") return *(const nv_bfloat16*)at;
    return name == "s8" ? *(const int8_t*)at : *(const uint8_t*)at;
  }
  void add(const Operand& to, float sum) const {
    size() == 1 ? void(to.as<int>() += (int)sum) : void(to.as<float>() += sum);
  }
};

inline Instruction copy(bool has_size) {
  return [=](const Operands& x) {
    unsigned size = has_size ? x[2].value : 16, read = x.back().value;
    unsigned char *to = shared_at(x[0].value, size), *from = (unsigned char*)x[1].value;
    if (read && x[1].value % size) __builtin_trap();
    memset(to, 0xff, size);
    copies[threadIdx.x].groups.back().push_back([=] { memset(to, 0, size), memcpy(to, from, read); });
  };
}

inline Instruction load_matrices(bool is_transposed) {
  return [=](const Operands& x) {
    as_a_warp(x, [&] {
      for (int n = 0; n < 8; n++) {
        int row = emulated_lane / 4, column = emulated_lane % 4 * 2 + n % 2;
        if (is_transposed) std::swap(row, column);
        auto* line = shared_at((*of_lane[n / 2 * 8 + row])[4].value, 16);
        memcpy(&x[n / 2].as<char>() + n % 2 * 2, line + 2 * column, 2);
      }
    });
  };
}

inline Instruction mma(int depth, Type a, Type b) {
  if (depth * a.size() != 32) __builtin_trap();
  return [=](const Operands& x) {
    as_a_warp(x, [&] {
      for (int n = 0; n < 4; n++) {
        int row = emulated_lane / 4, column = emulated_lane % 4 * 2 + n % 2;
        float sum = 0;
        for (int at = 0; at < 32; at += a.size()) {
          auto& left = (*of_lane[row * 4 + at / 4 % 4])[4 + at / 16 * 2 + n / 2];
          auto& right = (*of_lane[column * 4 + at / 4 % 4])[8 + at / 16];
          sum += a.read((char*)&left.value + at % 4) * b.read((char*)&right.value + at % 4);
        }
        a.add(x[n], sum);
      }
    });
  };
}

inline float described(uint64_t descriptor, Type type, bool is_transposed, int own, int k) {
  auto field = [&](int bit) { return (descriptor >> bit) % (1 << 14) * 16; };
  unsigned panel = 256 >> (descriptor >> 62), line = is_transposed ? k : own;
  unsigned along = (is_transposed ? own : k) * type.size();
  unsigned at = field(0) + line / 8 * field(32) + line % 8 * panel + along / panel * field(16) + along % panel;
  return type.read(shared_at(at ^ at / 128 % (panel / 16) * 16, 1));
}

inline Instruction wgmma(int width, int depth, Type a, Type b, bool turns_a, bool turns_b) {
  return [=](const Operands& x) {
    unsigned thread = threadIdx.x % 128;
    products[threadIdx.x].groups.back().push_back([=] {
      for (int n = 0; n < width / 2; n++) {
        int row = thread / 32 * 16 + n / 2 % 2 * 8 + thread % 32 / 4;
        int column = n / 4 * 8 + thread % 4 * 2 + n % 2;
        float sum = 0;
        for (int k = 0; k < depth; k++)
          sum += described(x[width / 2].value, a, turns_a, row, k) *
                 described(x[width / 2 + 1].value, b, turns_b, column, k);
        a.add(x[n], sum);
      }
    });
  };
}

inline Instruction decode(const std::string& text) {
  auto starts = [&](const char* name) { return text.rfind(name, 0) == 0; };
  Queue* queues = starts("cp.") ? copies : products;
  if (starts("cp.async.commit_group") || starts("wgmma.commit_group"))
    return [=](auto&) { queues[threadIdx.x].groups.emplace_back(); };
  if (starts("cp.async.wait_group") || starts("wgmma.wait_group"))
    return [=](auto& x) { queues[threadIdx.x].await(x[0].value); };
  if (starts("cp.async.c")) return copy(starts("cp.async.ca"));
  if (starts("ldmatrix.sync.aligned.m8n8.x4")) return load_matrices(text.find(".trans") != text.npos);
  if (text.empty() || starts("fence.proxy.async") || starts("wgmma.fence")) return [](auto&) {};
  int width, depth;
  char a[5], b[5];
  if (sscanf(text.c_str(), "mma.sync.aligned.m16n8k%d.row.col.%*[^.].%4[^.].%4[^.]", &depth, a, b) == 3)
    return mma(depth, {a}, {b});
  if (sscanf(text.c_str(), "wgmma.mma_async.sync.aligned.m64n%dk%d.%*[^.].%4[^.].%4s", &width, &depth, a, b) != 4)
    __builtin_trap();
  auto flag = [&](int from_end) { return depth == 16 && text[text.size() - from_end] == '1'; };
  return wgmma(width, depth, {a}, {b}, flag(5), flag(2));
}

}  // namespace ptx

#define PTX(text, ...) \
  do { static const auto instruction = ptx::decode(text); instruction({__VA_ARGS__}); } while (0)
