"""What moonpool does for other packages. A job loads each module only when it imports that package."""
