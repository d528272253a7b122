"""The learning rules, one to a module. `base.Algorithm` is what each of them implements."""
