"""Code that shipped experiments name. Stored specs refer to it, so its names must stay."""
