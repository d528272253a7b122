"""One adapter for each kind of environment. `base` has the interfaces that they implement."""
