"""Reads printed text: what each line says, which lines are the training curve, and at which step."""
