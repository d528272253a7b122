"""The code that runs name: which files it is, their copies, and whether it may run."""
