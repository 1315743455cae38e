"""The policy, the model families, and the two forward paths (plain and shared-context)."""

from mmrl.models.requirements import require_versions

require_versions()  # before any module here imports what an older library lacks
