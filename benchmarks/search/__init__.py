"""Records timings of many candidates, replays strategies on them, and trains the prior."""
