"""One trial's training loop: sample from the runners, update the learners, count."""
