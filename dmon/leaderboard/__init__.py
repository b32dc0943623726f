"""Ranks several runs, and tells them apart by the settings that differ."""

from dmon.leaderboard.labels import SHORT_CHARS
from dmon.leaderboard.ranking import Leaderboard, Standing, rank
from dmon.leaderboard.results import Result, Score
