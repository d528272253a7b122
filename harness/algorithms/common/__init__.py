"""The maths and the buffers that several algorithms use."""
