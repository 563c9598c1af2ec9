"""The Python client, and the drop-ins for stock MetaSchedule."""
