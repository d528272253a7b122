"""From a request to a run folder that is ready to train or to resume."""
