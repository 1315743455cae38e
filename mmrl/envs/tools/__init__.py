"""Tools that the policy may call while it answers a question."""
