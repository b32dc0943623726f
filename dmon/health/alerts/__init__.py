"""The rules that raise alerts. Each looks only backwards, so a replay shows what the live screen showed."""
