"""Networks, and policies that play without Ray. Only `description` and `spaces` avoid torch."""
