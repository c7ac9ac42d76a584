"""The web page: a JSON API over an index, and static files that use it."""
