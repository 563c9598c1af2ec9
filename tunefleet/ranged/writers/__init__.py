"""Kernels whose loops no schedule can say, written for a CPU's vectors and cores."""
