"""Values with no I/O: signatures, types, tensors, hardware, measurements, plans and the catalog."""
