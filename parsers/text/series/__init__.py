"""State across lines: the job, the step axis, the loss series and the other metrics."""
