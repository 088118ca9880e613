"""Files and batch jobs that survive a crash."""
