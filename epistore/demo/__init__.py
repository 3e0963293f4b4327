"""What `epistore demo` shows: a made-up dataset, and a small policy that learns from it."""
