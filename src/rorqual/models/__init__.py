"""DeepSeek and the dense models, and how their checkpoints are read."""
