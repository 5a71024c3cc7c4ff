"""Compiles, loads and starts the allocator. Every job under moonpool runs this."""
