"""Line charts in braille dots, from a run's curves down to the dots."""
