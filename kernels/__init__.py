"""The built-in operators, one folder each. Import them as `tiletune.kernels.NAME`."""
