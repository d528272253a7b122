"""A compiled engine that plays Melting Pot's substrates exactly as DeepMind's Lua engine does.

`levels/` has each level's rules, and `components/` those that several levels share. The other
modules are the engine: `blueprint` reads a substrate's config, `frame` plays it, `views` draws it,
and `games` offers a batch of games to Python. All that is compiled here compiles for a GPU too.
"""
