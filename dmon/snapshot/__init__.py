"""What a view draws: a run at one moment, as plain values. Views never touch the run itself."""

from dmon.health.results import ENDED, Alert, Evidence
from dmon.model.curve import EMPTY_CURVE, Curve, Summary
from dmon.model.headline import Headline, MetricChoice
from dmon.model.reading.memory import MemorySplit
from dmon.profile import wording as profile_wording
from dmon.profile.values import PAUSES, PHASES, Period, Profile, ProfileRequest, SourceLine
from dmon.snapshot.values import TOKENS_SEEN, CurveKey, RankView, RunEvent, Snapshot
from parsers import names
from parsers.events import Floats
