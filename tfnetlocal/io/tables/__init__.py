"""Maps a file's columns and axes to those of a network."""
