"""Compiles CUDA C++ with NVRTC and launches it through the driver API."""
