"""Joins the runs that are one experiment: the sources of one job, and jobs that continue each other."""
