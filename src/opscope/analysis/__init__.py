"""One question a module. Each takes a `Store`, returns rows, and never prints."""
