"""What operators are converted into. Each primitive adds a node, with its formula, to the graph."""
