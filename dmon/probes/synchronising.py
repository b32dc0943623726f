"""The torch calls that make the host wait for the work that it has launched on its GPU, as patterns."""

# These always wait, given a tensor on a GPU.
READS_BACK = "item|cpu|tolist|synchronize"
# These wait for some arguments.
MAY_WAIT = f"{READS_BACK}|numpy|nonzero|to|cuda"
