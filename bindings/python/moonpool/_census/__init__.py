"""Finds what the job's tensors are for, and where its steps end. It only reads, and knows nothing of the core."""
