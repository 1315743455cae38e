"""The models that a policy is distilled from: one beside it, one on a server, or a copy of the policy itself."""
