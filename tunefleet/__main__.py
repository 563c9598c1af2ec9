"""`python -m tunefleet`."""

from tunefleet.cli.main import main

main()
