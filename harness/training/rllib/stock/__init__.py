"""Trains a stock RLlib `Algorithm` under our stop rules, statistics and checkpoints."""
