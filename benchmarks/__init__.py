"""Benchmarks. They take minutes and need an idle machine, so no test runs them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
