"""Decides what each step does: admission, token budget, pages, prefix cache and draft width."""
