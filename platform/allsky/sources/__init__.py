"""One module per instrument or file layout."""
