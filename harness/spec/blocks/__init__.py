"""The blocks of a spec. Each module declares the keys of one or two, with their defaults."""
