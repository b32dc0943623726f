"""The entry point for tui/: a report's values, and the words for its ranks and frames."""

from dmon.health.stacks import Frame, is_library, location, own_frame
from dmon.stacks.suspect import names
from dmon.stacks.values import ANSWER_S, DISK_WAIT, STOPPED, RankStack, Stack, StackReport
from parsers.lines.splitter import STACKS_PREFIX
