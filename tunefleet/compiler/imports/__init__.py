"""From a stock database, or an export, to tasks with traces to measure."""
