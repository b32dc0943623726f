"""`python -m harness`: a launcher, or one of the ranks that a launcher starts."""

import os
import sys

from harness.rank_config import CONFIG_VARIABLE

if CONFIG_VARIABLE in os.environ:
    from harness.rank.main import main
else:
    from harness.launch.main import main

sys.exit(main())
