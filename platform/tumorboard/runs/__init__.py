"""A run's stored files, its leaderboard, comparisons between runs, and aliases."""
