"""What every layer uses: errors, files, keys of saved work, progress and sharing work between processes."""
