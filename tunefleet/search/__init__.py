"""Schedule spaces, the cost model and the strategy. These run in a supervised child."""
