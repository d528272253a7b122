"""All that is specific to a kind of environment. `kind` and `adapter` have the two interfaces."""
