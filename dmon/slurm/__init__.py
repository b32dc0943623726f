"""What Slurm says of a job, and where that job logs."""
