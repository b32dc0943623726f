"""What data parallelism needs on GPUs: a GPU for each rank, NCCL, and CUDA graphs that average."""
