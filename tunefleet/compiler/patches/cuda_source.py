"""Cuts a header out of the CUDA source that TVM writes.

Upstream, every source includes `<cuda/std/type_traits>` and few use it, but reading it takes most
of NVRTC's time.
"""

import re

_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s*namespace std \{[^}]*\}")


def without_unused_traits(source: str) -> str:
    lean = _TYPE_TRAITS.sub("", source, count=1)
    return source if re.search(r"(?<!cuda::)std::", lean) else lean
