"""The code that Numba compiles. Any edit in this folder makes all of it compile again."""
