"""`harness.resume`, and atomic writes for the checkpoints that a script saves itself."""
