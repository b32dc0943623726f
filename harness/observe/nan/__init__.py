"""Says where a NaN began. A job with neither a NaN nor `--stop-on-nan` loads only `watch` and `samples`."""
