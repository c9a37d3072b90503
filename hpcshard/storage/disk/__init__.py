"""New files on a file system: making them, writing their blocks, and giving them their names."""
