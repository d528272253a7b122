"""Training's games on a GPU, where the observations stay until they have been learned from.

`play` takes the steps, in tensors of fixed shape. After a rollout, `cutting` makes the fragments
and the records of episodes. `collector` joins the two, and knows who plays which episode.
"""
