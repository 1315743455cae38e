import os

DEVICE = os.environ.get("MMRL_TEST_DEVICE", "cpu")
