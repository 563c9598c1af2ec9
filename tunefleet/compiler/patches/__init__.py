"""Every place where tunefleet changes TVM, or reaches into its private parts.

Each module starts with the upstream behaviour that it works around. When TVM is upgraded,
`tests/unit/test_patches.py` shows which of those have gone.
"""
