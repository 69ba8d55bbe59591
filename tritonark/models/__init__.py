"""What acts on a whole model. Its public names are in `tritonark`."""
