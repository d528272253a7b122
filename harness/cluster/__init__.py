"""Ray as infrastructure: starting or joining it, shipping code, and pools of workers."""
