"""Sample sets, triggers, readers and downloads."""
