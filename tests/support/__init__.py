import os

DEVICE = os.environ.get("MMRL_TEST_DEVICE", "cpu")
LONG = bool(os.environ.get("MMRL_LONG_TESTS"))
