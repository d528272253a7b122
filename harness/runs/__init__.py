"""A run from request to result: setting it up, training its phases or trials, and saving it."""
