"""The database: its rows, the queries by name, and the migrations."""
