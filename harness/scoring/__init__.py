"""What the `evaluate` command does with stored runs."""
