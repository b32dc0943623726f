"""Reads what a command printed with --json."""

import json

import pytest


def runs_of(done):
    assert done.code == 0, done.err
    return json.loads(done.out, parse_constant=pytest.fail)["runs"]
