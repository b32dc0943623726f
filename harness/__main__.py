"""`python -m harness`: a launcher, or one of the ranks that a launcher starts with the same arguments."""

import os
import sys

from harness.link import TICKET_VARIABLE

if TICKET_VARIABLE in os.environ:
    from harness.worker import main
else:
    from harness.launcher import main

sys.exit(main())
