"""The public archives: which files a request means, and fetching them."""
