"""Writes CPU kernels that serve every size in a range, from the plans tuned at a few sizes."""
