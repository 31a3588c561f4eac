"""`import`, `export`, `rebase` and `backport`: editing the series."""
