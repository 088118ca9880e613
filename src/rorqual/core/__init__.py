"""Plain data that every process shares: configuration, requests, plans and results."""
