"""What a job printed: read a page at a time, or with the lines that its ranks share folded."""

from dmon.output.ending import last_line
from dmon.output.file_pane import FilePane
from dmon.output.files import OutputFile, output_files
from dmon.output.folded_pane import FoldedPane, fold
from dmon.output.follower import Follower
from dmon.output.lines import OutputLine, split_rank
