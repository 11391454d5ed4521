"""`python -m kprof`, which is the same as the `kprof` command."""

import sys

from kprof.cli import main

sys.exit(main())
