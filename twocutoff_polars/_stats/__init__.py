"""Statistics of arrays. Nothing here knows of frames or threads."""
