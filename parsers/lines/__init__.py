"""What all text logs share: splitting into lines, launchers' prefixes, and timestamps."""
