"""``local_copy``: ``fetching`` syncs a source into a draft, and ``cache`` keeps the results."""
