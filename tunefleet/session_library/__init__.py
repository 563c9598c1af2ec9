"""Makes the library that a session loads, which needs no TVM."""
