"""Names of readings that have a meaning. Any other name is a plain metric."""

LOSS = "loss"
EVAL_LOSS = "eval_loss"
LR = "lr"
GRAD_NORM = "grad_norm"

# One rank's work and times in one step.
TOKENS = "tokens"
SAMPLES = "samples"
STEP_S = "step_s"
DATA_S = "data_s"
WAIT_S = "wait_s"

VRAM_BYTES = "vram_bytes"
RAM_BYTES = "ram_bytes"

# Rates as a log prints them: the whole job's, which is never summed again, and one device's.
TOKENS_PER_S = "tokens_per_s"
TOKENS_PER_S_PER_DEVICE = "tokens_per_s_per_device"
SAMPLES_PER_S = "samples_per_s"
SAMPLES_PER_S_PER_DEVICE = "samples_per_s_per_device"

RATES = frozenset({TOKENS_PER_S, TOKENS_PER_S_PER_DEVICE, SAMPLES_PER_S, SAMPLES_PER_S_PER_DEVICE})
ALL = frozenset(value for key, value in globals().items() if key.isupper() and isinstance(value, str))
