"""Training as a job, through Ray's Jobs API."""
