"""Reading runs for people: one HTML page with its tables and figures, or DataFrames."""
