"""DeepMind's scenario bots: reading their SavedModels, and playing them without TensorFlow."""
