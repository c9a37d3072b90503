"""Moving arrays between their layouts and a file, with all ranks in step."""
