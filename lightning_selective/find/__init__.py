"""The search for failing groups that nobody named. docs/finding.md has the method."""
