"""The measure worker's child, which alone loads kernels. It needs only TVM's runtime."""
