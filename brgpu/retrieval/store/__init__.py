"""An index on the disk: its catalogue of files and pictures, and its shards of vectors."""
