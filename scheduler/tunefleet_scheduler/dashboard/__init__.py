"""The dashboard that the API serves, and the report that shares its plots."""
