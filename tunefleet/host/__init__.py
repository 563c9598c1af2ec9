"""This machine: its cores, memory, GPUs, linkers and processes."""
