"""Carries out plans on one device: row state, drafting, sampling and graphs."""
