"""What fills the middle of the screen: a view for each tab, for one rank, and for the list of runs."""
