"""The benchmark's jobs. Each takes a Context and yields rows of the table."""
