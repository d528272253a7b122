"""What is refused or warned about before training."""
