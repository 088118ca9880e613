"""The public Engine, and the supervision of the workers behind it."""
