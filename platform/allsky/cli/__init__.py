"""The `allsky` command."""
