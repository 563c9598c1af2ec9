"""A complex type for TVM: two float32 in 64 bits, as in NumPy's complex64."""

import tunefleet

ARITHMETIC = """
#include <stdint.h>

typedef union { uint64_t bits; struct { float re, im; }; } cmpl;

uint64_t cmpl_from_float(float real) { return (cmpl){.re = real, .im = 0}.bits; }

uint64_t cmpl_add(uint64_t left, uint64_t right) {
  cmpl a = {left}, b = {right};
  return (cmpl){.re = a.re + b.re, .im = a.im + b.im}.bits;
}

uint64_t cmpl_mul(uint64_t left, uint64_t right) {
  cmpl a = {left}, b = {right};
  return (cmpl){.re = a.re * b.re - a.im * b.im, .im = a.re * b.im + a.im * b.re}.bits;
}
"""

cmpl = tunefleet.Datatype(
    "cmpl",
    bits=64,
    operations={"Add": "cmpl_add", "Mul": "cmpl_mul"},
    casts={("float32", "cmpl"): "cmpl_from_float"},
    numpy_type="complex64",
)
plugin = tunefleet.Plugin(datatypes=[cmpl], c_sources=[ARITHMETIC])
