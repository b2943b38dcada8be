"""The only package that imports torch: it takes specs, paths and images, and returns arrays."""
