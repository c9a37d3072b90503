"""Files for other programs: `export` and `Series`."""
