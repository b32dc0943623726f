"""The key-value store through which launchers and ranks agree, outside any process group."""

# A job on one host listens on this address alone.
LOOPBACK = "127.0.0.1"
