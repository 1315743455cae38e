"""What the commands do, for Python and the command line alike.

Each function checks all that it can before it imports torch, so that a mistake is reported at once.
"""
