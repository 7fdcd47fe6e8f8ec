"""Programs that rebuild data which the package ships."""
