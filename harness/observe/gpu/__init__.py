"""The observer's part for CUDA and ROCm, which is loaded when the script first uses a GPU.

It never makes the script wait for the GPU, and makes no context on a GPU that the script does not use.
"""
