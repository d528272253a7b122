"""Policies as RLlib runs them: ours as its modules, and those that its own algorithms train."""
