"""Several seeds, or a sweep: many run folders inside one, trained as trials of one Tuner."""
