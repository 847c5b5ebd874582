"""Building blocks of the five scripts, one job a module. docs/architecture.md has the map."""
