"""The process that owns a device, and the loop that it runs."""
