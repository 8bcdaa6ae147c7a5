"""What tasks make in their own directories: kept, served to `fetch`, and passed to the next attempt."""
