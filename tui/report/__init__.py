"""`dmon report`: what a report says, and its two formats."""
