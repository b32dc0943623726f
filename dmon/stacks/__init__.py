"""Finds a running job's processes, reads their stacks with py-spy, and says which rank is the odd one."""
