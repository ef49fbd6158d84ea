"""From sources to stores."""
