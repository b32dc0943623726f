"""The files of a script: the calls that touch them, and private copies. It knows nothing of training."""
