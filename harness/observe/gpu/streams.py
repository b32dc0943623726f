"""Asks what the current CUDA stream does, without starting CUDA."""

import torch


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_on_side_stream() -> bool:
    """Where the steps that warm up for a capture run."""
    return torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream()
