"""Read at start-up by every Python process that the tests start, as tests/conftest.py puts this folder on their path.

The garbage collector's walks over the million objects of torch and transformers, during their import and at exit, are
otherwise a large part of such a process's time.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
