"""The JSON API, a router to a file. docs/page.md lists it, and /api/openapi.json describes it."""
