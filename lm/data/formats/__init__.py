"""Files as people save them: compression, encodings, tables and other layouts."""
