"""Playing saved policies without learning: in their own game, in scenarios, or together."""
