"""The views of a run, one for each tab, and the two that open over them."""
