"""Users' simulators that step many games at once, behind the one interface `Batch`."""
