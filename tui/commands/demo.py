"""Replay a run that was recorded on simulated GPUs. Needs neither torch nor a GPU."""

import argparse

import sample_logs
from dmon.catalog import Query
from tui.commands import replay

EXAMPLES = "".join(f"\n  dmon demo {name:12}{what}" for name, what in sample_logs.SCENARIOS.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenario", nargs="?", default="healthy", choices=sample_logs.SCENARIOS)
    replay.add_playback(parser)


def run(options: argparse.Namespace) -> int:
    return replay.play(Query((sample_logs.FOLDER / options.scenario,)), options, sample_logs.LABEL)
