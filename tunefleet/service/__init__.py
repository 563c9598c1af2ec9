"""What every service shares: its launch, settings, logs, broker and supervised children."""
